// A lock for holders that almost never meet. It takes one atomic operation where std::mutex takes
// two and two calls, which is a fifth of a warm allocation. The price is that waiters poll.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace cudamem {

class LightLock {
 public:
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }

  void lock() {
    for (int turn = 0; held_.load(std::memory_order_relaxed) || !try_lock(); turn += turn < 100) {
      if (turn < 100)
        std::this_thread::yield();
      else
        std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace cudamem
