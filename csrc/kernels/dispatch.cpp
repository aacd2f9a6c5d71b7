#include <atomic>
#include <stdexcept>

#include "kernels/kernels.h"

namespace distopt {

namespace baseline {
extern const Kernels table;
}
namespace avx2 {
extern const Kernels table;
}
namespace avx512 {
extern const Kernels table;
}

namespace {

std::vector<const Kernels*> runnable_tables() {
  std::vector<const Kernels*> tables{&baseline::table};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) {
    tables.push_back(&avx2::table);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      tables.push_back(&avx512::table);
    }
  }
#endif
  return tables;
}

std::atomic<const Kernels*>& chosen_table() {
  static std::atomic<const Kernels*> chosen{runnable_tables().back()};
  return chosen;
}

}  // namespace

const Kernels& kernels() { return *chosen_table().load(std::memory_order_relaxed); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* table : runnable_tables()) names.emplace_back(table->instruction_set);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels* table : runnable_tables()) {
    if (name == table->instruction_set) return chosen_table().store(table);
  }
  throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
}

}  // namespace distopt
