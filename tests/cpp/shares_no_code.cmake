# Fails if a wide build of the CPU kernel exports a function from outside its own namespace. The linker might give that
# copy to code that must run on any processor.
execute_process(COMMAND ${NM} --demangle --defined-only --extern-only ${OBJECT}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]*" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "rapt::cpu::${ISA}::|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "not inlined: ${functions}")
endif()
