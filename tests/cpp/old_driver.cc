// All that the CUDA runtime learns of a driver that is too old for it.
extern "C" int cuDriverGetVersion(int* version) {
  *version = 11080;
  return 0;
}
