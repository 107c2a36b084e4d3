#include "tuning/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "core/require.h"

namespace rapt::tuning {
namespace {

namespace fs = std::filesystem;

// Makes a system call again if a signal interrupted it, and throws if it failed.
template <class Call>
auto checked(Call call) {
  while (true) {
    if (const auto result = call(); result >= 0) return result;
    if (errno != EINTR) throw std::system_error(errno, std::generic_category());
  }
}

class OpenFile {
 public:
  OpenFile(const fs::path& path, int flags)
      : descriptor_(checked([&] { return open(path.c_str(), flags | O_CLOEXEC, DEFFILEMODE); })) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  void lock() const {
    checked([&] { return flock(descriptor_, LOCK_EX); });
  }

  std::string read_all() const {
    std::string text;
    std::array<char, 1 << 14> buffer{};
    while (const ssize_t count = checked([&] { return read(descriptor_, buffer.data(), buffer.size()); }))
      text.append(buffer.data(), count);
    return text;
  }

  void write_to_disk(std::string_view text) const {
    while (!text.empty()) text.remove_prefix(checked([&] { return write(descriptor_, text.data(), text.size()); }));
    checked([&] { return fsync(descriptor_); });
  }

 private:
  int descriptor_;
};

void replace(const fs::path& target, const std::string& text) {
  const fs::path draft = core::text(target.string(), ".", getpid(), ".tmp");
  try {
    OpenFile(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW).write_to_disk(text);
    if (fs::exists(target)) fs::permissions(draft, fs::status(target).permissions());
    fs::rename(draft, target);
  } catch (const std::system_error&) {
    unlink(draft.c_str());
    throw;
  }
}

}  // namespace

std::string read_file(const fs::path& path) try {
  return OpenFile(path, O_RDONLY).read_all();
} catch (const std::system_error& error) {
  core::fail("cannot read ", path.string(), ": ", error.code().message());
}

void rewrite_file(const fs::path& path, const std::function<std::string(const std::string&)>& change) try {
  const fs::path target = fs::weakly_canonical(fs::absolute(path));  // so that a link stays one
  // A lock on the file itself would be lost with the file that the new one replaces.
  const OpenFile folder(target.parent_path(), O_RDONLY | O_DIRECTORY);
  folder.lock();
  const bool exists = fs::exists(target);
  core::require(!exists || fs::is_regular_file(target), "cannot write ", path.string(), ": not a regular file");
  // Opened for writing too, since renaming would not respect a file that is read-only.
  replace(target, change(exists ? OpenFile(target, O_RDWR).read_all() : ""));
} catch (const std::system_error& error) {
  core::fail("cannot write ", path.string(), ": ", error.code().message());
}

}  // namespace rapt::tuning
