find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS
                    arguments.cc autograd.cc holdings.cc latent_call.cc module.cc plan.cc rotation.cc
                    torch_bridge.cc tuner.cc)
target_link_libraries(_core PRIVATE rapt)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(_core PRIVATE RAPT_VERSION="${PROJECT_VERSION}")
# The static CUDA runtime must not be confused with the one that torch has loaded.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
install(TARGETS _core LIBRARY DESTINATION rapt)
