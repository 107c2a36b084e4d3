target_sources(rapt PRIVATE choice.cc file.cc key.cc table.cc)

# The system's headers, or those of the PyPI package, whose place changes with each of pip's build environments.
find_path(nlohmann_json_headers nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include NO_CACHE REQUIRED)
set_source_files_properties(table.cc TARGET_DIRECTORY rapt PROPERTIES INCLUDE_DIRECTORIES ${nlohmann_json_headers})
