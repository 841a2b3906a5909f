// torch's CPU allocator for large tensors: best fit in one mapping whose pages are kept between steps.
// training/allocator.py builds and installs this, and says why.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <set>

namespace {

constexpr size_t SMALLEST = 128 << 10;  // malloc does well below this
constexpr size_t LINE = 64, HUGE_PAGE = 2 << 20;
// Tensors of a power-of-two size would otherwise lie end to end and compete for the same cache sets.
constexpr size_t STAGGER = 5 * LINE;

constexpr size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }

class Arena {
 public:
  std::mutex mutex;

  Arena(char* start, size_t size) : start(start), end(start + size), top(start) {}

  bool holds(void* pointer) const { return pointer >= start && pointer < end; }

  // Null when the arena is full.
  char* take(size_t bytes) {
    if (bytes > size_t(end - start)) return nullptr;
    const size_t size = round_up(bytes, LINE) + STAGGER;
    std::lock_guard<std::mutex> lock(mutex);
    char* block = top;
    if (const auto fit = holes_by_size.lower_bound({size, nullptr}); fit != holes_by_size.end()) {
      const size_t room = fit->first;
      block = fit->second;
      remove_hole(holes.find(block));
      if (room > size) add_hole(block + size, room - size);
    } else if (size <= size_t(end - top)) {
      top += size;
    } else {
      return nullptr;
    }
    taken.emplace(block, size);
    return block;
  }

  void give_back(char* block) {
    std::lock_guard<std::mutex> lock(mutex);
    size_t size = taken.extract(block).mapped();
    if (const auto after = holes.find(block + size); after != holes.end()) {
      size += after->second;
      remove_hole(after);
    }
    if (auto before = holes.lower_bound(block); before != holes.begin()) {
      if (--before; before->first + before->second == block) {
        block = before->first;
        size += before->second;
        remove_hole(before);
      }
    }
    if (block + size == top) top = block;
    else add_hole(block, size);
  }

  void release_unused() {
    std::lock_guard<std::mutex> lock(mutex);
    for (const auto& [hole, size] : holes) release(hole, hole + size);
    release(top, end);
  }

 private:
  char *const start, *const end, *top;  // Everything from `top` on is free.
  std::map<char*, size_t> taken, holes;
  std::set<std::pair<size_t, char*>> holes_by_size;

  void add_hole(char* hole, size_t size) {
    holes.emplace(hole, size);
    holes_by_size.emplace(size, hole);
  }

  void remove_hole(std::map<char*, size_t>::iterator hole) {
    holes_by_size.erase({hole->second, hole->first});
    holes.erase(hole);
  }

  static void release(char* from, char* to) {
    const size_t first = round_up(size_t(from), HUGE_PAGE), last = size_t(to) / HUGE_PAGE * HUGE_PAGE;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
  }
};

Arena* arena = nullptr;  // never destroyed, as tensors may outlive static objects

void free_tensor(void* data) {
  if (!arena->holds(data)) return c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  c10::profiledCPUMemoryReporter().Delete(data);
  arena->give_back(static_cast<char*>(data));
}

struct ArenaAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes < SMALLEST ? nullptr : arena->take(bytes);
    if (data) c10::profiledCPUMemoryReporter().New(data, bytes);
    else data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);  // with its usual out-of-memory error
    return {data, data, &free_tensor, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free_tensor; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

// Reserves addresses only; a page becomes memory when it is first written.
extern "C" int install(size_t size) {
  if (arena) return true;
  if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return false;  // someone else's
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return false;
  madvise(start, size, MADV_HUGEPAGE);
  arena = new Arena(static_cast<char*>(start), size);
  // A loader's worker must not be forked while another thread holds the lock.
  const auto unlock = [] { arena->mutex.unlock(); };
  pthread_atfork([] { arena->mutex.lock(); }, unlock, unlock);
  c10::SetCPUAllocator(new ArenaAllocator);
  return true;
}

extern "C" void release_unused() {
  if (arena) arena->release_unused();
}
