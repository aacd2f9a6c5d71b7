#include <atomic>
#include <stdexcept>

#include "kernels/conversions.h"
#include "kernels/kernels.h"

namespace distopt {

namespace baseline {
extern const Kernels table;
extern const Conversions conversion_table;
}  // namespace baseline
namespace avx2 {
extern const Kernels table;
extern const Conversions conversion_table;
}  // namespace avx2
namespace avx512 {
extern const Kernels table;
extern const Conversions conversion_table;
}  // namespace avx512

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

const Conversions& conversions() {
#ifdef __x86_64__
  if (&kernels() == &avx512::table) return avx512::conversion_table;
  if (&kernels() == &avx2::table) return avx2::conversion_table;
#endif
  return baseline::conversion_table;
}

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
