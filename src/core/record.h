// A key of a packed cache: e4m3 codes with a scale for each group of them, and then any channels in bfloat16.
// It stands for a key in bfloat16, as the format's other readers have it, so a code times its scale is rounded to that.
#pragma once

#include "core/number.h"

namespace rapt::core {

inline constexpr int kRecordValueChannels = 512;
inline constexpr int kRecordWideChannels = 64;  // if it has any
inline constexpr int kRecordTailOffset = 528;   // of those, where they follow 512 codes. Else they follow the codes

struct Record {
  int codes;  // 0 for plain rows
  int log2_group;
  int wide_offset;     // from the codes to the channels in bfloat16; 0 if there are none
  bool has_exponents;  // as its scales, in e8m0. Otherwise those are float32

  RAPT_HOST_DEVICE explicit operator bool() const { return codes > 0; }
  RAPT_HOST_DEVICE int channels() const { return codes + (wide_offset > 0 ? kRecordWideChannels : 0); }

  RAPT_HOST_DEVICE int scale_bytes() const { return (codes >> log2_group) * (has_exponents ? 1 : 4); }

  RAPT_HOST_DEVICE float scale(const char* scales, int channel) const {
    const int group = channel >> log2_group;
    if (!has_exponents) return reinterpret_cast<const float*>(scales)[group];
    const auto exponent = static_cast<uint8_t>(scales[group]);
    return exponent == 0 ? 0x1p-127F : bits_as<float>(uint32_t{exponent} << 23);
  }

  RAPT_HOST_DEVICE float value(const char* row, const char* scales, int channel) const {
    if (channel >= codes) return load_wide_number(row + wide_offset, DType::kBFloat16, channel - codes);
    return from_bfloat16(to_bfloat16(from_e4m3(row[channel]) * scale(scales, channel)));
  }

  // The biased exponent of the scale for a group whose largest magnitude is this. A power of two leaves FlashMLA, which
  // rounds scales to bfloat16, the same values.
  static RAPT_HOST_DEVICE int exponent_for(float largest) {
    constexpr uint32_t kToNextPower = (1 << 21) - 1;  // carries if the mantissa is above 448's
    return greater(static_cast<int>((bits_as<uint32_t>(largest) + kToNextPower) >> 23) - 8, 127 - 13);
  }

  static RAPT_HOST_DEVICE uint8_t code_of(float x, int exponent) {
    return to_e4m3(x * bits_as<float>(static_cast<uint32_t>(254 - exponent) << 23));
  }

  RAPT_HOST_DEVICE void store_scale(char* scales, int channel, int exponent) const {
    const int group = channel >> log2_group;
    if (has_exponents) {
      scales[group] = static_cast<char>(exponent);
    } else {
      reinterpret_cast<uint32_t*>(scales)[group] = exponent << 23;
    }
  }
};

}  // namespace rapt::core
