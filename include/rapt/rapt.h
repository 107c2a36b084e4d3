// Rapt: ragged and paged attention for LLM serving.
#pragma once

#include "rapt/append.h"
#include "rapt/attention.h"
#include "rapt/batch.h"
#include "rapt/build.h"
#include "rapt/context.h"
#include "rapt/error.h"
#include "rapt/fault.h"
#include "rapt/merge.h"
#include "rapt/new_rows.h"
#include "rapt/rotary.h"
#include "rapt/tensor.h"
#include "rapt/tuning.h"
