#include "core/number.h"

#include <gtest/gtest.h>

#include <climits>
#include <cmath>
#include <numeric>

#include "cpu/kernel.h"
#include "support.h"

namespace rapt::core {
namespace {

struct Format {
  const char* name;
  DType type;
  int mantissa_bits;
  int bias;
  int largest_code;  // that is finite
  bool has_infinity;

  int sign_bit() const { return is_fp8(type) ? 0x80 : 0x8000; }

  // Of a code without its sign, as if no code were infinity or NaN.
  double magnitude(int code) const {
    const int exponent = code >> mantissa_bits;
    const int mantissa = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }

  float value(int code) const {
    const int rest = code & ~sign_bit();
    const float beyond = has_infinity && rest == largest_code + 1 ? kInfinity : kNaN;
    const float size = rest <= largest_code ? static_cast<float>(magnitude(rest)) : beyond;
    return code == rest ? size : -size;
  }

  int encode(float x) const {
    std::uint16_t wide = 0;
    uint8_t narrow = 0;
    store_number(is_fp8(type) ? static_cast<void*>(&narrow) : &wide, type, 0, x);
    return wide | narrow;
  }
};

class NarrowFormat : public testing::TestWithParam<Format> {};

INSTANTIATE_TEST_SUITE_P(, NarrowFormat,
                         testing::Values(Format{"Float16", DType::kFloat16, 10, 15, 0x7BFF, true},
                                         Format{"BFloat16", DType::kBFloat16, 7, 127, 0x7F7F, true},
                                         Format{"E4M3", DType::kE4M3, 3, 7, 0x7E, false},
                                         Format{"E5M2", DType::kE5M2, 2, 15, 0x7B, true}),
                         [](const auto& named) { return named.param.name; });

bool is_same_number(float a, float b) {
  return std::isnan(a) ? std::isnan(b) : bits_as<uint32_t>(a) == bits_as<uint32_t>(b);
}

TEST_P(NarrowFormat, DecodesEveryCodeSinglyAndInVectors) {
  const Format& format = GetParam();
  const int count = 2 * format.sign_bit();
  std::vector<std::uint16_t> wide(count);
  std::iota(wide.begin(), wide.end(), 0);
  const std::vector<uint8_t> narrow(wide.begin(), wide.end());
  const void* codes = is_fp8(format.type) ? static_cast<const void*>(narrow.data()) : wide.data();
  for (int code = 0; code < count; ++code) {
    ASSERT_PRED2(is_same_number, load_number(codes, format.type, code), format.value(code)) << code;
  }
  for (const cpu::Kernel* kernel : cpu::runnable_kernels()) {
    std::vector<float> values(count);
    kernel->widen(static_cast<const char*>(codes), format.type, count, values.data());
    for (int code = 0; code < count; ++code) {
      ASSERT_PRED2(is_same_number, values[code], format.value(code)) << kernel->name << ", " << code;
    }
  }
}

TEST_P(NarrowFormat, RoundsToNearestAndTiesToEven) {
  const Format& format = GetParam();
  for (int code = 0; code <= format.largest_code; ++code) {
    const int next = code == format.largest_code && is_fp8(format.type) ? code : code + 1;
    const auto tie = static_cast<float>((format.magnitude(code) + format.magnitude(code + 1)) / 2);
    for (const auto& [x, expected] :
         {std::pair{format.value(code), code}, std::pair{std::nextafter(tie, 0.F), code},
          std::pair{tie, code % 2 == 0 ? code : next}, std::pair{std::nextafter(tie, kInfinity), next}}) {
      ASSERT_EQ(format.encode(x), expected) << x;
      ASSERT_EQ(format.encode(-x), expected | format.sign_bit()) << -x;
    }
  }
}

TEST_P(NarrowFormat, OverflowsToInfinityOrSaturatesIfFp8) {
  const Format& format = GetParam();
  const int expected = format.largest_code + (is_fp8(format.type) ? 0 : 1);
  for (const float x : {std::numeric_limits<float>::max(), kInfinity}) {
    EXPECT_EQ(format.encode(x), expected);
    EXPECT_EQ(format.encode(-x), expected | format.sign_bit());
  }
}

TEST_P(NarrowFormat, KeepsNaNWhateverItsPayload) {
  const Format& format = GetParam();
  for (const uint32_t bits : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(format.value(format.encode(bits_as<float>(bits))))) << std::hex << bits;
  }
}

TEST(Divisor, AgreesWithDivisionAroundMultiples) {
  std::vector<int> values(2000);
  std::iota(values.begin(), values.end(), 1);
  for (int bit = 11; bit < 31; ++bit) values.insert(values.end(), {(1 << bit) - 1, 1 << bit, (1 << bit) + 1});
  values.push_back(INT_MAX);
  test::Random random(0);
  for (const int value : values) {
    const Divisor divisor = Divisor::of(value);
    const int most = INT_MAX / value;
    ASSERT_EQ(divisor.quotient(INT_MAX), most) << value;
    for (const int times : {1, random.between(1, most), most}) {
      ASSERT_EQ(divisor.quotient(times * value), times) << value;
      ASSERT_EQ(divisor.quotient(times * value - 1), times - 1) << value;
    }
  }
}

}  // namespace
}  // namespace rapt::core
