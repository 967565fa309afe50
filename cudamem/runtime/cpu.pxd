cdef extern from "cudamem/cpu.hpp" namespace "cudamem" nogil:
    void stream_bytes(char* target, const char* source, size_t, const char* next, size_t next_size)
    void end_streaming()
    void copy_past_cache(char* target, const char* source, size_t size)
    void demote(char*, size_t)
    void prefetch(const char*, size_t)
    void touch(char*)
    void spin()
