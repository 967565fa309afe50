// Persistent helper threads. The thread that posts a task can always run it alone, so work
// finishes even when every helper is busy or none can be started.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace cudamem {

// `run` claims pieces of work from `argument` until none is left; many threads call it at once.
struct Task {
  void (*run)(void*) = nullptr;
  void* argument = nullptr;
  int seats = 0;  // helpers that may still join
  std::atomic<int> active{0};
};

// Its threads are detached, so an instance must never be destroyed.
class Workers {
 public:
  // Invites threads to run `task`, until it has `helpers`. It may be repeated after some have left.
  void post(Task* task, int helpers) {
    if (helpers <= task->active) return;
    std::unique_lock<std::mutex> lock(mutex_);
    const int missing = helpers - task->active - task->seats;
    if (missing <= 0) return;
    while (threads_ < helpers && start_thread()) ++threads_;
    if (task->seats == 0) open_.push_back(task);
    task->seats += missing;
    seats_ += missing;
    wake_some(lock);
  }

  // Withdraws the invitation and waits for the helpers that took it.
  void join(Task* task) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (task->seats) {
      open_.erase(std::find(open_.begin(), open_.end(), task));
      seats_ -= task->seats;
      task->seats = 0;
    }
    lock.unlock();
    const auto done = [task] { return task->active == 0; };
    if (spin_until(done)) return;
    lock.lock();
    left_.wait(lock, done);
  }

 private:
  // Waking a sleeping thread costs tens of microseconds, as much as a whole small copy.
  template <class Condition>
  static bool spin_until(Condition met) {
    const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (!met()) {
      if (std::chrono::steady_clock::now() > end) return false;
      std::this_thread::yield();
    }
    return true;
  }

  // Each thread that joins wakes two more, which spreads the cost of waking.
  void wake_some(std::unique_lock<std::mutex>& lock) {
    const int count = std::min({2, sleeping_, seats_ - spinning_});
    lock.unlock();
    for (int i = 0; i < count; ++i) posted_.notify_one();
  }

  bool start_thread() {
    // Signals belong to the application's threads. A fault that is blocked could not be handled.
    sigset_t all, previous;
    sigfillset(&all);
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    const bool started = pthread_create(&thread, nullptr, &Workers::enter, this) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    if (started) pthread_detach(thread);
    return started;
  }

  static void* enter(void* self) {
    pthread_setname_np(pthread_self(), "cudamem-worker");
    for (;;) static_cast<Workers*>(self)->serve_one();
  }

  void serve_one() {
    std::unique_lock<std::mutex> lock(mutex_, std::defer_lock);
    ++spinning_;
    const bool locked = spin_until([&] { return seats_ > 0 && lock.try_lock(); });
    --spinning_;
    if (!locked) {
      lock.lock();
      ++sleeping_;
      // One that wakes too late for a short task spins for the next, or every task would pay to
      // wake it and none would get its help.
      if (open_.empty()) posted_.wait(lock);
      --sleeping_;
    }
    if (open_.empty()) return;
    Task* task = open_.front();
    ++task->active;
    --seats_;
    if (--task->seats == 0) open_.erase(open_.begin());
    wake_some(lock);
    task->run(task->argument);
    if (--task->active == 0) {
      lock.lock();
      left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, left_;
  std::vector<Task*> open_;
  std::atomic<int> seats_{0}, spinning_{0};
  int threads_ = 0, sleeping_ = 0;
};

}  // namespace cudamem
