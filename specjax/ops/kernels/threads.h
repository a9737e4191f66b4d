// The kernels' threads and their working memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specjax {

// Takes effect if it is called before the first parallel job.
void set_thread_count(int count);
int thread_count();

// Calls task(context, i) for each i below count, and returns when all have run.
void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context);

template <class Task>
static void parallel_for(int64_t count, const Task& task) {
  run_tasks(count, [](const void* t, int64_t i) { (*static_cast<const Task*>(t))(i); }, &task);
}

// Aligned memory of the calling thread, valid until it next asks for the same use.
enum class Use { kJob, kTask, kRow, kExperts };
void* scratch(Use use, size_t bytes);

}  // namespace specjax
