// finish_kernel OBJECT
// Prints the size of the code that nvcc has embedded in an object, and tells each sm_90a kernel where its code lies.
//
// A kernel must know that to prefetch it, and PTX cannot name the instruction that gives it, LEPC. So ptx::own_code
// reads a performance counter twice, and this program puts LEPC in the place of each read. Left as they are, the reads
// give an empty range.
#include <elf.h>

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <span>
#include <stdexcept>
#include <string>

namespace {

// Of sm_90a. The low half begins with the operation, a predicate and the register to write.
struct Instruction {
  uint64_t low;
  uint64_t high;
};

constexpr uint64_t kPredicateAndRegister = 0xFFF000;
constexpr uint64_t kScheduling = ~uint64_t{0} << 41;
constexpr uint64_t kStallAndYield = uint64_t{0x1F} << 41;
constexpr uint64_t kLongestStall = uint64_t{15} << 41;

// CS2R Rn, SR_PM7
bool is_placeholder(Instruction instruction) {
  return (instruction.low & ~kPredicateAndRegister) == 0x805 && (instruction.high & ~kScheduling) == 0x17200;
}

// LEPC Rn, offset: the next instruction's address, plus the offset. The stall covers any difference in latency.
Instruction load_address(Instruction placeholder, uint64_t offset) {
  return {0x94E | (placeholder.low & kPredicateAndRegister) | offset << 24,
          (placeholder.high & kScheduling & ~kStallAndYield) | kLongestStall};
}

template <class T>
T read_at(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// The first placeholder gets its own place, and the second the end.
void fill_placeholders(std::span<char> code) {
  int count = 0;
  for (size_t next = sizeof(Instruction); next <= code.size(); next += sizeof(Instruction)) {
    char* place = &code[next - sizeof(Instruction)];
    const auto found = read_at<Instruction>(place);
    if (!is_placeholder(found)) continue;
    const Instruction filled = load_address(found, count++ == 0 ? 0 : code.size() - next);
    std::memcpy(place, &filled, sizeof filled);
  }
  if (count != 0 && count != 2) throw std::runtime_error("ptxas has not kept both reads of ptx::own_code whole");
}

// There is one ELF file for each GPU, and in it a section of code for each kernel. Returns whether this is such a file.
bool finish_file(char* file, const std::string& name) {
  const auto header = read_at<Elf64_Ehdr>(file);
  if (header.e_machine != EM_CUDA) return false;
  const unsigned gpu = header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xFF;
  for (size_t index = 0; index < header.e_shnum; ++index) {
    const auto section = read_at<Elf64_Shdr>(file + header.e_shoff + index * header.e_shentsize);
    if ((section.sh_flags & SHF_EXECINSTR) == 0) continue;
    std::cout << "code size: " << name << " for sm_" << gpu << ", " << (section.sh_size + 512) / 1024 << " KB\n";
    if (gpu == 90) fill_placeholders({file + section.sh_offset, section.sh_size});
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::filesystem::path path = argc == 2 ? argv[1] : "";
  std::ifstream in(path, std::ios::binary);
  std::string object(std::istreambuf_iterator<char>(in), {});
  bool has_code = false;
  for (size_t at = 0; (at = object.find(ELFMAG, at + 1)) != std::string::npos;)
    has_code |= finish_file(&object[at], path.stem().stem());
  if (!has_code) std::cout << "warning: " << path << " has its code compressed, which makes short calls slower\n";
  // A compiler cache may have a hard link to the old file.
  if (!in || !std::filesystem::remove(path) || !(std::ofstream(path, std::ios::binary) << object).flush())
    throw std::runtime_error("cannot rewrite the object '" + path.string() + "'");
} catch (const std::exception& error) {
  std::cerr << "finish_kernel: " << error.what() << '\n';
  return 1;
}
