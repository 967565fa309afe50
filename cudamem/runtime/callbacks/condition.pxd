from libcpp.mutex cimport mutex


cdef extern from "<chrono>" namespace "std::chrono" nogil:
    cdef cppclass microseconds:
        microseconds(long)

cdef extern from "<condition_variable>" nogil:
    cdef cppclass Condition "std::condition_variable_any":
        void notify_all()
        void wait(mutex&)
        void wait_for(mutex&, microseconds)
