// Tuning tables as JSON. docs/tuning.md gives the format.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tuning/choice.h"
#include "tuning/key.h"

namespace rapt::tuning {

// The calls that share an entry.
struct Bucket {
  std::string device;
  Key key;

  bool is_on(std::string_view name) const;  // in any letter case
  std::string describe() const;
};

struct Entry {
  Bucket bucket;
  std::optional<Choice> choice;  // empty if it has a word that this release does not know
};

// Kept for people to read.
struct Measurement {
  std::string name;
  double default_us;
  double tuned_us;
};

struct Winner {
  Bucket bucket;
  std::optional<Choice> choice;  // without one the default has won, and the bucket's entry goes
  std::vector<Measurement> measurements;
};

std::vector<Entry> read_table(const std::filesystem::path& path);

// Creates the table if need be. A winner replaces the choice of its own bucket, and all else is kept.
void add_to_table(const std::filesystem::path& path, std::span<const Winner> winners);

}  // namespace rapt::tuning
