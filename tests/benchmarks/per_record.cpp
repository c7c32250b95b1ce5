// The throughput baseline. It assembles tasks as vendor libraries do: one record at a time, with hash maps
// and a callback per task, in one process.
//
//   g++ -O2 -std=c++17 per_record.cpp -o per_record && ./per_record STARS_SOC_FILE...
//
// Only assembly is timed. File reading, name lookup and delivery to a subscriber process are excluded.
// The output is one JSON line for the fastest of five passes. docs/performance.md compares it with tasktap.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <functional>
#include <mutex>
#include <unordered_map>
#include <vector>

// One record of an Ascend STARS device log.
struct Record {
  uint16_t header;  // The low 6 bits are the RecordType.
  uint16_t magic;
  uint16_t stream_id;
  uint16_t task_id;
  uint64_t ticks;
  uint16_t unused;
  uint16_t subtask_id;
  uint8_t padding[44];
  unsigned type() const { return header & 63; }
  // The low 16 bits are zero, so that a subtask's key can add `subtask_id`.
  uint64_t task_key() const { return uint64_t{stream_id} << 32 | uint64_t{task_id} << 16; }
};
static_assert(sizeof(Record) == 64);
enum RecordType { kBegin = 0, kEnd = 1, kSubtaskBegin = 34, kSubtaskEnd = 35 };

constexpr uint64_t kNsPerTick = 20;
constexpr int kPassCount = 5;
// Tasks are registered this many records before they are processed, as a host launches ahead of its device.
constexpr size_t kLookaheadRecords = 8192;

struct Span {
  uint64_t start_ns;
  uint64_t end_ns;
};

struct Task {
  Span span;
  std::vector<Span> subtasks;
};

using Callback = std::function<void(const Task&)>;

class Assembler {
 public:
  void register_task(uint64_t task_key, Callback callback) {
    std::lock_guard guard(mutex_);
    tasks_.try_emplace(task_key);
    callbacks_.try_emplace(task_key, std::move(callback));
  }

  void process_record(const Record& record) {
    std::lock_guard guard(mutex_);
    const auto task_entry = tasks_.find(record.task_key());
    if (task_entry == tasks_.end()) return;
    Task& task = task_entry->second;
    const uint64_t timestamp_ns = record.ticks * kNsPerTick;
    const uint64_t subtask_key = record.task_key() | record.subtask_id;
    switch (record.type()) {
      case kBegin:
        task.span.start_ns = timestamp_ns;
        break;
      case kSubtaskBegin:
        subtask_start_ns_[subtask_key] = timestamp_ns;
        break;
      case kSubtaskEnd:
        task.subtasks.push_back({subtask_start_ns_[subtask_key], timestamp_ns});
        subtask_start_ns_.erase(subtask_key);
        break;
      case kEnd:
        task.span.end_ns = timestamp_ns;
        callbacks_[record.task_key()](task);
        callbacks_.erase(record.task_key());
        tasks_.erase(task_entry);
    }
  }

 private:
  std::mutex mutex_;
  std::unordered_map<uint64_t, Task> tasks_;
  std::unordered_map<uint64_t, Callback> callbacks_;
  std::unordered_map<uint64_t, uint64_t> subtask_start_ns_;
};

int main(int argc, char** argv) {
  std::vector<Record> records;
  for (int i = 1; i < argc; ++i) {
    std::ifstream file(argv[i], std::ios::binary);
    Record record;
    while (file.read(reinterpret_cast<char*>(&record), sizeof record)) records.push_back(record);
  }
  if (records.empty()) {
    std::fputs("usage: per_record STARS_SOC_FILE...\n", stderr);
    return 2;
  }

  double best_seconds = 1e9;
  uint64_t task_count = 0;
  uint64_t subtask_count = 0;
  uint64_t busy_ns = 0;
  for (int pass = 0; pass < kPassCount; ++pass) {
    Assembler assembler;
    task_count = 0;
    subtask_count = 0;
    busy_ns = 0;
    const auto start_time = std::chrono::steady_clock::now();
    for (size_t chunk_start = 0; chunk_start < records.size(); chunk_start += kLookaheadRecords) {
      const size_t chunk_end = std::min(records.size(), chunk_start + kLookaheadRecords);
      for (size_t i = chunk_start; i < chunk_end; ++i) {
        if (records[i].type() != kBegin) continue;
        assembler.register_task(records[i].task_key(), [&](const Task& task) {
          ++task_count;
          subtask_count += task.subtasks.size();
          busy_ns += task.span.end_ns - task.span.start_ns;
        });
      }
      for (size_t i = chunk_start; i < chunk_end; ++i) assembler.process_record(records[i]);
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_time;
    best_seconds = std::min(best_seconds, elapsed.count());
  }
  std::printf("{\"records\": %zu, \"tasks\": %lu, \"subtasks\": %lu, \"busy_ns\": %lu, "
              "\"records_per_s\": %.0f}\n",
              records.size(), task_count, subtask_count, busy_ns, records.size() / best_seconds);
}
