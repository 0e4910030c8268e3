#include "agent/checkup.h"

#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>

#include <boost/version.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/crypto.h>

#include "base/fd.h"
#include "base/resources.h"
#include "kernels/elementwise.h"
#include "net/secure_channel.h"

namespace ripstop {
namespace {

std::string limit_of(int resource) {
  rlimit limit{};
  check_system(::getrlimit(resource, &limit), "read a limit");
  const auto text = [](rlim_t value) {
    return value == RLIM_INFINITY ? "unlimited" : fmt::to_string(value);
  };
  if (limit.rlim_cur == limit.rlim_max) return text(limit.rlim_cur);
  return fmt::format("{}, which can be raised to {}", text(limit.rlim_cur), text(limit.rlim_max));
}

std::string usable_memory() {
  const double total = static_cast<double>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  std::string text = fmt::format("{:.1f} GB", total / 1e9);
  double allowed = 0;
  if (std::ifstream("/sys/fs/cgroup/memory.max") >> allowed && allowed < total) {
    text += fmt::format(", of which this container may use {:.1f} GB", allowed / 1e9);
  }
  return text;
}

}  // namespace

std::vector<Field> describe_build() {
#ifdef __clang__
  const std::string compiler = "Clang " __clang_version__;
#else
  const std::string compiler = "GCC " __VERSION__;
#endif
#ifdef __OPTIMIZE__
  const std::string speed = ", optimised";
#else
  const std::string speed = ", not optimised";
#endif
  return {{"compiler", compiler + speed},
          {"libraries",
           fmt::format("OpenSSL {}, Boost {}.{}, fmt {}", OpenSSL_version(OPENSSL_VERSION_STRING),
                       BOOST_VERSION / 100000, BOOST_VERSION / 100 % 1000, FMT_VERSION / 10000)},
          {"protocol", fmt::to_string(kProtocolVersion)}};
}

std::vector<Field> describe_machine() {
  const Mapping trial(create_memory_file(1), Mapping::Access::kWrite);
  utsname system{};
  check_system(::uname(&system), "name the system");
  return {{"system", fmt::format("{} {} on {}", system.sysname, system.release, system.machine)},
          {"CPU vendor", cpu_vendor()},
          {"instruction set", std::string(name_of(supported_instruction_sets().back()))},
          {"cores", fmt::to_string(usable_cores())},
          {"memory", usable_memory()},
          {"open files", limit_of(RLIMIT_NOFILE)},
          {"processes", limit_of(RLIMIT_NPROC)}};
}

}  // namespace ripstop
