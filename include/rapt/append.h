#pragma once

#include "rapt/attention.h"

namespace rapt {

struct Cache {
  Tensor k;  // as in KeySource
  Tensor v;
  float k_scale = 1;  // stored value = real value / scale, saturated for FP8
  float v_scale = 1;
  Layout layout = Layout::kNHD;
  Tensor k_head_scales;  // float32, optional: [KV heads] or a single element, by which the scale is multiplied
  Tensor v_head_scales;
};

// Writes k and v, [rows, KV heads, dim] each, into a cache. All tensors are on the cache's device.
// With equal types and no scale the bits are copied. The cache overlaps no other argument, and its V overlaps its K
// only as the same channels that `v` is of `k`, or shifted by whole pages, with slots that keep the two apart.
void append(const Tensor& k, const Tensor& v, const Cache& cache, const Slots& slots, Stream stream = {});

struct PackedCache {
  Tensor records;
  KvFormat format = KvFormat::kPlain;
};

// Packs k, [rows, 1, dim], or k followed by the channels of `k_tail`. A group's scale is the least power of two from
// 2^-13 on under which it fits e4m3.
void append_packed(const Tensor& k, const Tensor& k_tail, const PackedCache& cache, const Slots& slots,
                   Stream stream = {});

}  // namespace rapt
