// Reading a file whole, and replacing it so that no crash and no other writer can spoil it.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace rapt::tuning {

std::string read_file(const std::filesystem::path& path);

// `change` gets the present text, which is empty for a new file. Writers take turns, and readers see the old text or
// the new.
void rewrite_file(const std::filesystem::path& path, const std::function<std::string(const std::string&)>& change);

}  // namespace rapt::tuning
