#include "tuning/table.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/require.h"
#include "tuning/file.h"

namespace rapt::tuning {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormatVersion = 1;

// Each list is in the order of its enum.
constexpr auto kTypeNames = std::to_array<std::string_view>({"float32", "float16", "bfloat16", "e4m3", "e5m2"});
constexpr auto kMaskNames = std::to_array<std::string_view>({"none", "all", "fresh"});
using Names = std::span<const std::string_view>;

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = 'A' <= letter && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lower;
}

template <class Enum>
std::optional<Enum> find_word(Names names, std::string_view word) {
  const auto found = std::ranges::find(names, lower_case(word));
  return found == names.end() ? std::nullopt : std::optional(static_cast<Enum>(found - names.begin()));
}

// Takes the members of one object. Its errors say where that is.
class Reader {
 public:
  Reader(const Json& object, std::string place) : object_(object), place_(std::move(place)) {
    core::require(object.is_object(), place_, ": expected an object, got ", object.type_name());
  }

  bool has(const char* name) const { return object_.contains(name); }
  Reader object(const char* name) { return {take(name, &Json::is_object, "an object"), place_ + ": " + name}; }
  const Json& list(const char* name) { return take(name, &Json::is_array, "a list"); }
  std::string text(const char* name) { return take(name, &Json::is_string, "a string").get<std::string>(); }
  void flag(const char* name, bool& value) { value = take(name, &Json::is_boolean, "true or false").get<bool>(); }

  void number(const char* name, int& value) {
    constexpr const char* kExpected = "a whole number from 0 to 2^31 - 1";
    const auto whole = take(name, &Json::is_number_integer, kExpected).get<std::uint64_t>();
    if (whole > INT32_MAX) refuse(name, kExpected);  // as a negative one is by now
    value = static_cast<int>(whole);
  }

  void bucket(const char* name, int64_t& value, bool may_be_zero = false) {
    const char* expected = may_be_zero ? "0 or a power of two" : "a power of two";
    const auto whole = take(name, &Json::is_number_integer, expected).get<std::uint64_t>();
    if (whole == 0 ? !may_be_zero : !std::has_single_bit(whole) || whole > INT64_MAX) refuse(name, expected);
    value = static_cast<int64_t>(whole);
  }

  template <class Enum>
  void word(const char* name, Enum& value, Names names) {
    const std::optional<Enum> found = find_word<Enum>(names, text(name));
    if (!found) refuse(name, "one of " + Json(std::vector(names.begin(), names.end())).dump());
    value = *found;
  }

  std::optional<std::string> first_untaken() const {
    for (const auto& member : object_.items()) {
      if (!taken_.contains(member.key())) return member.key();
    }
    return std::nullopt;
  }

  void refuse_untaken() const {
    if (const auto name = first_untaken()) core::fail(place_, ": unknown field ", Json(*name));
  }

 private:
  const Json& take(const char* name, bool (Json::*has_type)() const noexcept, std::string_view expected) {
    core::require(has(name), place_, ": the field \"", name, "\" is missing");
    const Json& value = object_.at(name);
    if (!(value.*has_type)()) refuse(name, expected);
    taken_.insert(name);
    return value;
  }

  [[noreturn]] void refuse(const char* name, std::string_view expected) const {
    const Json& value = object_.at(name);
    core::fail(place_, ": ", name, ": expected ", expected, ", got ",
               value.is_structured() ? value.type_name() : value.dump());
  }

  const Json& object_;
  std::string place_;
  std::set<std::string> taken_;
};

struct Writer {
  Json& object;

  void flag(const char* name, bool value) const { object[name] = value; }
  void number(const char* name, int value) const { object[name] = value; }
  void bucket(const char* name, int64_t value, bool /*may_be_zero*/ = false) const { object[name] = value; }
  template <class Enum>
  void word(const char* name, Enum value, Names names) const {
    object[name] = names[static_cast<size_t>(value)];
  }
};

template <class Fields>
void visit_key(Key& key, Fields& fields) {
  fields.number("workers", key.plan.workers);
  fields.word("dtype", key.plan.dtype, kTypeNames);
  fields.word("kv_dtype", key.plan.kv_dtype, kTypeNames);
  fields.number("kv_heads", key.plan.kv_heads);
  fields.number("group", key.plan.group);
  fields.number("head_dim", key.plan.head_dim);
  fields.number("v_head_dim", key.plan.v_head_dim);
  fields.flag("v_in_k", key.is_v_in_k);
  fields.number("page_size", key.plan.page_size);
  fields.flag("fresh", key.plan.has_fresh);
  fields.word("mask", key.mask, kMaskNames);
  fields.flag("causal", key.is_causal);
  fields.bucket("window", key.plan.window, true);
  fields.flag("sinks", key.has_sinks);
  fields.flag("temperature", key.has_temperature);
  fields.bucket("requests", key.requests);
  fields.bucket("queries", key.queries);
  fields.bucket("keys", key.keys);
}

Key read_key(Reader fields) {
  Key key{};
  visit_key(key, fields);
  fields.refuse_untaken();
  return key;
}

// A later release may have more to choose, so what is unknown here is no error.
std::optional<Choice> read_choice(Reader fields) {
  Choice choice{lower_case(fields.text("kernel"))};
  // Format 1 also names a second shape of the decode kernel, and the stages of its ring.
  if (choice.kernel == "decode-wide") choice.kernel = "decode";
  if (int stages = 0; fields.has("stages")) fields.number("stages", stages);
  if (fields.has("tile_rows")) fields.number("tile_rows", choice.tile_rows);
  const auto split = fields.has("split") ? find_word<Split>(kSplitNames, fields.text("split")) : Split::kDefault;
  if (!split || fields.first_untaken()) return std::nullopt;
  choice.split = *split;
  return choice;
}

Json to_json(Bucket bucket) {
  Json entry = {{"device", bucket.device}};
  const Writer fields{entry["key"]};
  visit_key(bucket.key, fields);
  return entry;
}

Json to_json(const Choice& choice) {
  Json object = {{"kernel", choice.kernel}};
  if (choice.tile_rows > 0) object["tile_rows"] = choice.tile_rows;
  Writer{object}.word("split", choice.split, kSplitNames);
  return object;
}

Json to_json(const std::vector<Measurement>& measurements) {
  const auto rounded = [](double us) { return std::round(us * 100) / 100; };
  Json list = Json::array();
  for (const auto& [name, default_us, tuned_us] : measurements)
    list.push_back({{"case", name}, {"default_us", rounded(default_us)}, {"tuned_us", rounded(tuned_us)}});
  return list;
}

// Follows the parser, to name the entry in which it fails, and to refuse a repeated field: it would drop the first.
Json parse(const std::string& text, const std::string& file) {
  using Event = Json::parse_event_t;
  constexpr int kEntryDepth = 2;
  std::vector<std::set<std::string>> open_objects;
  int entries = 0;
  const auto place = [&] {
    if (entries == 0) return file;
    return core::text(file, open_objects.size() > 1 ? ": entry " : ": after entry ", entries);
  };
  const auto follow = [&](int depth, Event event, const Json& value) {
    if (event == Event::object_start) open_objects.emplace_back(), entries += depth == kEntryDepth;
    if (event == Event::object_end) open_objects.pop_back();
    if (event == Event::key && !open_objects.back().insert(value.get<std::string>()).second)
      core::fail(place(), ": the field ", value, " comes twice");
    return true;
  };
  try {
    return Json::parse(text, follow);
  } catch (const Json::exception& error) {
    // Without the library's code in front, and the bytes that it last read, which need not be text.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find(' ') + 1);
    core::fail(place(), ": expected complete JSON in UTF-8: ", reason.substr(0, reason.find("; last read")));
  }
}

std::vector<Entry> read_entries(const Json& table, const std::string& file) {
  Reader whole(table, file);
  int version = 0;
  whole.number("format_version", version);
  core::require(version == kFormatVersion, file, ": format_version: expected ", kFormatVersion,
                ", which this release of Rapt reads, got ", version);
  std::vector<Entry> entries;
  std::map<std::pair<std::string, Key>, size_t> numbers;
  for (const Json& object : whole.list("entries")) {
    const size_t number = entries.size() + 1;
    const std::string place = core::text(file, ": entry ", number);
    Reader fields(object, place);
    const Bucket bucket{fields.text("device"), read_key(fields.object("key"))};
    const auto [first, is_new] = numbers.try_emplace({lower_case(bucket.device), bucket.key}, number);
    core::require(is_new, place, ": has the same device and key as entry ", first->second);
    entries.push_back({bucket, read_choice(fields.object("choice"))});
  }
  return entries;
}

void add(Json& table, const Winner& winner, const std::string& file) {
  const std::vector<Entry> entries = read_entries(table, file);
  const auto own = std::ranges::find_if(entries, [&](const Entry& entry) {
    return entry.bucket.key == winner.bucket.key && entry.bucket.is_on(winner.bucket.device);
  });
  Json& list = table["entries"];
  if (!winner.choice) {
    if (own != entries.end()) list.erase(own - entries.begin());
    return;
  }
  if (own == entries.end()) list.push_back(to_json(winner.bucket));
  Json& entry = list[own - entries.begin()];
  entry["choice"] = to_json(*winner.choice);
  entry["measured"] = to_json(winner.measurements);
}

}  // namespace

bool Bucket::is_on(std::string_view name) const { return lower_case(device) == lower_case(name); }

std::string Bucket::describe() const { return to_json(*this).dump(); }

std::vector<Entry> read_table(const std::filesystem::path& path) {
  return read_entries(parse(read_file(path), path), path);
}

void add_to_table(const std::filesystem::path& path, std::span<const Winner> winners) {
  rewrite_file(path, [&](const std::string& text) {
    Json table =
        text.empty() ? Json{{"format_version", kFormatVersion}, {"entries", Json::array()}} : parse(text, path);
    for (const Winner& winner : winners) add(table, winner, path);
    read_entries(table, path);  // so that nothing is written which could not be read
    return table.dump(2) + "\n";
  });
}

}  // namespace rapt::tuning
