// Shares the tasks of a call between the calling thread and others, and lets the caller cancel them. The others come
// from a process-wide pool, unless the application lends its own.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>

#include "tilewise/tilewise.h"

namespace tilewise::cpu {

class Team;
struct Job;

// What a task knows of the thread that runs it.
struct Worker {
  Job& job;
  int index;  // below the `workers` given to for_each; 0 is the calling thread

  // Leaves the task, by an exception, if the call is cancelled. It is called before each run of tasks, and by tasks
  // between tiles.
  void checkpoint() const;

  // Takes the task that this thread will run next, and returns its number; or -1 if too few are left to take one early.
  // It is not for tasks that wait for each other.
  int64_t reserve_task() const;

  mutable int64_t next = 0, end = 0;  // the tasks that it has taken and not yet begun
};

// A rising number that one task publishes and later tasks wait for. Tasks start in order, so such a wait ends.
class alignas(64) Progress {
 public:
  static void reset(Progress* memory, int64_t count);  // to -1
  void publish(int64_t value);
  void await(int64_t value, const Worker& worker) const;

 private:
  std::atomic<int64_t> value_{-1};
};

// The threads of one call.
class Team {
 public:
  explicit Team(const tilewise_attention_args& args);

  // How many threads this many multiply-adds can keep busy for longer than it takes to wake them.
  int workers_for(double multiply_adds) const;

  // For long work on the calling thread, outside for_each.
  void stop_if_cancelled();

  // Runs body(task, worker) for every task below `tasks`, and returns when all have ended. Bodies run with subnormal
  // floats flushed to zero: arithmetic on them is very slow, and the bits must not depend on the caller's mode.
  //
  // A thread takes up to `longest_run` neighbours at once. For short tasks, that spares the threads a contest for each,
  // and lets each read memory in one stream. Tasks that wait for each other must be taken singly.
  template <class Body>
  void for_each(int64_t tasks, int workers, const Body& body, int longest_run = 1) {
    run(tasks, workers, longest_run, &body,
        [](const void* body, int64_t task, const Worker& worker) { (*static_cast<const Body*>(body))(task, worker); });
  }

 private:
  friend struct Worker;
  friend struct Job;
  class Pool;
  class Loan;
  using Invoke = void (*)(const void* body, int64_t task, const Worker& worker);

  void run(int64_t tasks, int workers, int longest_run, const void* body, Invoke invoke);
  void poll();
  void throw_if_cancelled() const;

  const tilewise_attention_args& args_;
  const uint64_t callers_float_mode_;
  std::chrono::steady_clock::time_point next_poll_;
  std::atomic<bool> cancelled_{false};
  std::exception_ptr failure_;  // of the task that stopped the others
};

}  // namespace tilewise::cpu
