// Reading memory that may be gone: a map whose file is cut short (SIGBUS), or freed (SIGSEGV).
// Its state must exist once, so only one module may include it.
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <algorithm>
#include <atomic>

namespace cudamem {

class FaultGuard {
  using Handler = void (*)(int, siginfo_t*, void*);
  static constexpr int kSlots = 4;

 public:
  // Puts our handler in front of whichever is there now. Calls must not overlap.
  template <int Signal>
  static void arm() {
    // Whoever later restores one of ours must get what was behind it then, so each has a slot.
    constexpr Handler handlers[kSlots] = {handle<Signal, 0>, handle<Signal, 1>, handle<Signal, 2>,
                                          handle<Signal, 3>};
    struct sigaction current = {}, ours = {};
    if (!has_key() || sigaction(Signal, nullptr, &current) != 0) return;
    for (auto handler : handlers) {
      if (current.sa_sigaction == handler) return;
    }
    int slot = 0;
    while (slot < used_<Signal> && previous_<Signal>[slot].sa_handler != current.sa_handler) ++slot;
    slot = std::min(slot, kSlots - 1);
    used_<Signal> = std::max(used_<Signal>, slot + 1);
    previous_<Signal>[slot] = current;
    passed_on_by_<Signal> = 0;
    ours.sa_sigaction = handlers[slot];
    ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    armed_ = sigaction(Signal, &ours, nullptr) == 0 || armed_;
  }

  // False if `work` met a fault. It is then abandoned, so it may own nothing.
  static bool run(void (*work)(void*), void* argument) {
    sigjmp_buf landing;
    volatile bool finished = false;
    if (sigsetjmp(landing, 0) == 0) {
      if (armed_) pthread_setspecific(landing_, &landing);
      work(argument);
      finished = true;
    }
    if (armed_) pthread_setspecific(landing_, nullptr);
    return finished;
  }

 private:
  static bool has_key() {
    static const bool made = pthread_key_create(&landing_, nullptr) == 0;
    return made;
  }

  template <int Signal, int Slot>
  static void handle(int number, siginfo_t* info, void* context) {
    if (void* landing = pthread_getspecific(landing_)) {
      // A handler that calls this one, as a sanitizer's does, may have blocked the signal.
      const auto* interrupted = static_cast<ucontext_t*>(context);
      if (interrupted) pthread_sigmask(SIG_SETMASK, &interrupted->uc_sigmask, nullptr);
      siglongjmp(*static_cast<sigjmp_buf*>(landing), 1);
    }
    // Not ours, so step aside. The former handler may pass it back, and then it is fatal.
    const struct sigaction fatal = {};
    const bool back = passed_on_by_<Signal>.exchange(pthread_self()) == pthread_self();
    sigaction(number, back ? &fatal : &previous_<Signal>[Slot], nullptr);
    if (info->si_code <= 0) raise(number);  // it was sent, and will not recur by itself
  }

  static inline pthread_key_t landing_;
  template <int Signal>
  static inline struct sigaction previous_[kSlots];
  template <int Signal>
  static inline int used_;
  template <int Signal>
  static inline std::atomic<pthread_t> passed_on_by_;
  static inline std::atomic<bool> armed_{false};
};

}  // namespace cudamem
