// A pool for jobs that last tens of microseconds, which is less than it takes to wake a thread:
// workers spin between jobs, and sleep once the jobs stop coming.
#include "threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace specjax {
namespace {

constexpr auto kSpinTime = std::chrono::milliseconds(2);
int threads_wanted = 1;

// Yields now and then, so that a spinning thread never starves one of XLA's on the same core.
void relax(int spins) {
  if (spins % 64 == 63) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int i = 1; i < threads; ++i) std::thread([this, i] { serve(i); }).detach();
  }

  void run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    std::lock_guard<std::mutex> one_job(job_mutex_);
    const int64_t threads = shares_.size();
    for (int64_t i = 0; i < threads; ++i) {
      shares_[i].next.store(count * i / threads, std::memory_order_relaxed);
      shares_[i].end = count * (i + 1) / threads;
    }
    task_ = task;
    context_ = context;
    std::fegetenv(&rounding_);

    ++epoch_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    work(0);
    ++epoch_;
    for (int spins = 0; working_ > 0; ++spins) relax(spins);
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  // A thread's own share is contiguous, which keeps its reads in order. Then it helps the others,
  // so that a job never waits for a worker that is asleep.
  void work(size_t self) {
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      Share& share = shares_[(self + offset) % shares_.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t i = share.next.fetch_add(1, std::memory_order_relaxed);
        if (i < share.end) task_(context_, i);
      }
    }
  }

  void serve(size_t self) {
    for (uint64_t seen = 0;;) {
      seen = next_epoch(seen);
      if (seen % 2 == 0) continue;
      ++working_;
      if (epoch_ == seen) {
        // XLA flushes denormals. A result must not depend on the thread that computed it.
        std::fesetenv(&rounding_);
        work(self);
      }
      --working_;
    }
  }

  uint64_t next_epoch(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 0; epoch_ == seen; ++spins) {
      relax(spins);
      if (spins % 64 == 63 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock<std::mutex> lock(sleep_mutex_);
        ++sleepers_;
        wake_.wait(lock, [&] { return epoch_ != seen; });
        --sleepers_;
      }
    }
    return epoch_;
  }

  std::vector<Share> shares_;
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  std::fenv_t rounding_;
  alignas(64) std::atomic<uint64_t> epoch_{0};  // Odd while a job is open to workers.
  alignas(64) std::atomic<int> working_{0};
  std::atomic<int> sleepers_{0};
  std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace

void set_thread_count(int count) { threads_wanted = std::max(count, 1); }
int thread_count() { return threads_wanted; }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  if (count == 1) return task(context, 0);
  static Pool* pool = new Pool(threads_wanted);  // Never freed: its threads outlive main.
  pool->run(count, task, context);
}

void* scratch(Use use, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffers[4];
  auto& buffer = buffers[static_cast<int>(use)];
  if (buffer.size() * sizeof(Line) < bytes) buffer.resize(bytes / sizeof(Line) + 1);
  return buffer.data();
}

}  // namespace specjax
