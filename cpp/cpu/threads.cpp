#include "cpu/threads.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "common/failure.h"
#include "cpu/machine.h"

namespace tilewise::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr auto kPollInterval = 25ms;
// Long enough to bridge the gap between two calls, and too short to take a core from another library's threads.
constexpr auto kSpinTime = 100us;
constexpr double kMultiplyAddsPerWorker = 1 << 20;
constexpr double kMostWorkers = 1024;

struct Cancelled {};

template <class Condition>
bool spin_until(const Condition& holds) {
  for (const auto deadline = Clock::now() + kSpinTime; !holds(); relax()) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace

struct Job {
  Team& team;
  const int64_t tasks;
  const int workers, longest_run;
  const void* const body;
  const Team::Invoke invoke;
  alignas(64) std::atomic<int64_t> next_task{0};  // apart from the above, which every task reads
  int seats_taken = 1;                            // guarded by the pool's mutex
  std::atomic<int> helping{0};                    // the other threads that are inside work()

  // Runs get shorter towards the end, so that the threads finish together.
  void take_run(const Worker& worker) {
    const int64_t length = std::clamp<int64_t>((tasks - next_task) / (4 * std::max(workers, 1)), 1, longest_run);
    worker.next = next_task.fetch_add(length);
    worker.end = std::min(worker.next + length, tasks);
  }

  void work(int seat) {
    const FloatMode mode(FloatMode::flush_to_zero());
    const Worker worker{*this, seat};
    try {
      for (int done = 0;; done = (done + 1) % longest_run) {
        if (worker.next >= worker.end) take_run(worker);
        if (worker.next >= worker.end) break;
        if (done == 0) worker.checkpoint();
        invoke(body, worker.next++, worker);
      }
    } catch (const Cancelled&) {
      // Team::run reports it, once every thread has left the job.
    } catch (...) {
      if (!team.cancelled_.exchange(true)) team.failure_ = std::current_exception();
    }
  }
};

// A caller works on its own job and never waits for a helper to arrive, so concurrent callers cannot starve each other.
class Team::Pool {
 public:
  // The pool is never destroyed, for its threads outlive main. A forked child has none of them, and starts afresh.
  static Pool& instance() {
    static std::atomic<Pool*> current{nullptr};
    Pool* pool = current;
    if (pool) return *pool;
    auto fresh = std::make_unique<Pool>();
    if (pthread_atfork(nullptr, nullptr, [] { current = nullptr; }) != 0) throw std::bad_alloc();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  void run(Job& job) {
    open(job);
    job.work(0);
    close(job);
  }

 private:
  void open(Job& job) {
    {
      const std::lock_guard lock(mutex_);
      while (threads_ < job.workers - 1 && start_thread()) ++threads_;
      open_jobs_.push_back(&job);
      any_open_ = true;
    }
    for (int seat = 1; seat < job.workers; ++seat) job_opened_.notify_one();
  }

  void close(Job& job) {
    std::unique_lock lock(mutex_);
    withdraw(job);
    lock.unlock();
    const auto alone = [&] { return job.helping == 0; };
    while (!spin_until(alone)) {
      job.team.poll();
      lock.lock();
      helper_left_.wait_for(lock, kPollInterval, alone);
      lock.unlock();
    }
  }

  void withdraw(Job& job) {
    open_jobs_.erase(std::remove(open_jobs_.begin(), open_jobs_.end(), &job), open_jobs_.end());
    any_open_ = !open_jobs_.empty();
  }

  // The thread blocks every signal, so that they reach the application's own threads.
  bool start_thread() {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    const auto entry = [](void* pool) -> void* { static_cast<Pool*>(pool)->serve(); };
    const bool started = pthread_create(&thread, nullptr, entry, this) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    if (started) pthread_detach(thread);
    return started;
  }

  [[noreturn]] void serve() {
    const auto wanted = [this] { return any_open_.load(); };
    for (;;) {
      spin_until(wanted);
      std::unique_lock lock(mutex_);
      job_opened_.wait(lock, wanted);
      Job& job = *open_jobs_.front();
      const int seat = job.seats_taken++;
      if (job.seats_taken == job.workers) withdraw(job);
      ++job.helping;
      lock.unlock();

      job.work(seat);

      lock.lock();
      withdraw(job);
      if (--job.helping == 0) helper_left_.notify_all();  // the caller may now destroy the job
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_, helper_left_;
  std::vector<Job*> open_jobs_;  // those with a free seat
  std::atomic<bool> any_open_{false};
  int threads_ = 0;
};

// Runs a job on the threads of args.parallel.
class Team::Loan {
 public:
  explicit Loan(Job& job) : job_(job) {}

  void run() {
    const tilewise_attention_args& args = job_.team.args_;
    args.parallel(args.parallel_context, [](void* loan) { static_cast<Loan*>(loan)->enter(); }, this);
    if (!has_led_) lead();
  }

 private:
  void enter() {
    if (std::this_thread::get_id() == caller_) return lead();
    const int seat = seats_taken_++;
    if (seat >= job_.workers) return;
    ++job_.helping;
    job_.work(seat);
    --job_.helping;
  }

  // The caller stays until the others are done, since only it may ask whether to cancel.
  void lead() {
    has_led_ = true;
    job_.work(0);
    while (!spin_until([this] { return job_.helping == 0; })) {
      job_.team.poll();
      std::this_thread::yield();
    }
  }

  Job& job_;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<int> seats_taken_{1};
  bool has_led_ = false;
};

Team::Team(const tilewise_attention_args& args) : args_(args), callers_float_mode_(FloatMode::current()) {
  if (args.cancel) next_poll_ = Clock::now() + kPollInterval;
}

int Team::workers_for(double multiply_adds) const {
  const double useful = std::min(multiply_adds / kMultiplyAddsPerWorker, kMostWorkers);
  if (useful < 2) return 1;
  return static_cast<int>(std::min<double>(useful, args_.threads > 0 ? args_.threads : available_cpus()));
}

void Team::run(int64_t tasks, int workers, int longest_run, const void* body, Invoke invoke) {
  Job job{*this, tasks, static_cast<int>(std::min<int64_t>(workers, tasks)), longest_run, body, invoke};
  if (job.workers <= 1) {
    job.work(0);
  } else if (args_.parallel) {
    Loan(job).run();
  } else {
    Pool::instance().run(job);
  }
  if (failure_) std::rethrow_exception(failure_);
  throw_if_cancelled();
}

void Team::throw_if_cancelled() const {
  if (cancelled_) throw Failure(TILEWISE_CANCELLED, "the cancel callback stopped the call");
}

void Team::stop_if_cancelled() {
  poll();
  throw_if_cancelled();
}

void Team::poll() {
  if (!args_.cancel || cancelled_ || Clock::now() < next_poll_) return;
  const FloatMode mode(callers_float_mode_);
  try {
    if (args_.cancel(args_.cancel_context)) cancelled_ = true;
  } catch (...) {
    cancelled_ = true;  // unwinding from here would pull the job from under its helpers
  }
  next_poll_ = Clock::now() + kPollInterval;
}

void Worker::checkpoint() const {
  if (index == 0) job.team.poll();
  if (job.team.cancelled_) throw Cancelled{};
}

int64_t Worker::reserve_task() const {
  if (next >= end && job.next_task + job.workers <= job.tasks) job.take_run(*this);
  return next < end ? next : -1;
}

void Progress::reset(Progress* memory, int64_t count) { std::uninitialized_default_construct_n(memory, count); }

void Progress::publish(int64_t value) { value_.store(value, std::memory_order_release); }

void Progress::await(int64_t value, const Worker& worker) const {
  const auto reached = [&] { return value_.load(std::memory_order_acquire) >= value; };
  if (reached()) return;
  while (!spin_until(reached)) {
    worker.checkpoint();
    std::this_thread::sleep_for(kSpinTime);  // the publisher may be waiting for this very core
  }
}

}  // namespace tilewise::cpu
