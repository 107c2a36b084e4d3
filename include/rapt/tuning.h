#pragma once

#include <filesystem>
#include <string>

namespace rapt {

// Applies a table that `rapt tune` wrote to the calls and plans that follow, in all threads. It replaces the previous
// table, or that of RAPT_TUNING; an empty path leaves none. If it throws, the previous one stays.
// Returns a warning about the entries that cannot be applied on this machine, or else an empty string.
std::string load_tuning(const std::filesystem::path& path);

}  // namespace rapt
