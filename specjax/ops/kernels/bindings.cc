// The library's entry points: handlers for XLA, and plain C functions for ctypes.
// Shapes are checked in Python, when a call is traced.
#include <algorithm>
#include <string>
#include <string_view>

#include "kernels.h"
#include "pages.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

#define SPECJAX_EXPORT extern "C" __attribute__((visibility("default")))

namespace specjax {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;

// An empty array stands for an operand that is absent.
float* optional(const Floats& array) {
  return array.element_count() ? array.typed_data() : nullptr;
}

Matrix matrix_of(int32_t format, const ffi::AnyBuffer& panels, const Floats& scales,
                 int64_t outputs, int64_t inputs) {
  return {Format(format), panels.untyped_data(), optional(scales), outputs,
          inputs,         panels.dimensions()[1]};
}

template <class Function>
ffi::Error with_kernels(std::string_view name, Function function) {
  const Kernels* kernels = find_kernels(std::string(name).c_str());
  if (!kernels)
    return ffi::Error::InvalidArgument("this processor cannot run " + std::string(name));
  function(*kernels);
  return ffi::Error::Success();
}

ffi::Error linear(Floats x, ffi::Buffer<ffi::PRED> live, ffi::AnyBuffer panels, Floats scales,
                  Floats norm_scale, Floats norm_bias, Floats bias, Floats after, Floats residual,
                  ffi::Result<Floats> out, std::string_view isa, int32_t format, int64_t inputs,
                  int32_t prologue, float epsilon, float after_epsilon, float gain) {
  const Matrix weight = matrix_of(format, panels, scales, out->dimensions().back(), inputs);
  return with_kernels(isa, [&](const Kernels& kernels) {
    kernels.linear({weight, int64_t(live.element_count()), x.typed_data(), live.typed_data(),
                    Prologue(prologue), epsilon, after_epsilon, gain, optional(norm_scale),
                    optional(norm_bias), optional(bias), optional(after), optional(residual),
                    out->typed_data()});
  });
}

ffi::Error rms_norm(Floats x, Floats scale, ffi::Result<Floats> out, std::string_view isa,
                    float epsilon) {
  const size_t size = scale.element_count();
  return with_kernels(isa, [&](const Kernels& kernels) {
    for (size_t i = 0; i < x.element_count(); i += size)
      kernels.rms_norm(x.typed_data() + i, size, scale.typed_data(), epsilon,
                       out->typed_data() + i);
  });
}

ffi::Error experts(Floats x, Floats logits, ffi::Buffer<ffi::PRED> live, ffi::AnyBuffer up,
                   Floats up_scales, ffi::AnyBuffer down, Floats down_scales, Floats norm_scale,
                   Floats residual, Floats up_bias, Floats down_bias, Floats scales,
                   ffi::Result<Floats> out, std::string_view isa, int32_t up_format,
                   int32_t down_format, int64_t hidden, int64_t chosen, bool normalized,
                   int32_t activation, float epsilon, float gain) {
  const int64_t width = x.dimensions().back(), count = logits.dimensions().back();
  return with_kernels(isa, [&](const Kernels& kernels) {
    kernels.experts({matrix_of(up_format, up, up_scales, count * 2 * hidden, width),
                     matrix_of(down_format, down, down_scales, count * width, hidden),
                     int64_t(live.element_count()), count, chosen, x.typed_data(),
                     logits.typed_data(), live.typed_data(), normalized, Prologue(activation),
                     epsilon, gain, norm_scale.typed_data(), residual.typed_data(),
                     optional(up_bias), optional(down_bias), optional(scales), out->typed_data()});
  });
}

// The states' result aliases their operand.
ffi::Error delta_rule(Floats inputs, Floats recent, Ints plan, Floats norm_scale, Floats,
                      ffi::Result<Floats> out, ffi::Result<Floats> states, std::string_view isa,
                      int64_t key_heads, float epsilon) {
  const auto sizes = states->dimensions();
  return with_kernels(isa, [&](const Kernels& kernels) {
    kernels.delta_rule({sizes[0], inputs.dimensions()[1], key_heads, sizes[1], sizes[2], sizes[3],
                        recent.dimensions()[1], inputs.typed_data(), recent.typed_data(),
                        plan.typed_data(), norm_scale.typed_data(), epsilon, states->typed_data(),
                        out->typed_data()});
  });
}

// The cache's results alias its operands, so it is updated in place.
ffi::Error attention(Floats qkv, Ints positions, Floats frequencies, Floats q_norm, Floats k_norm,
                     ffi::AnyBuffer, ffi::AnyBuffer, Ints row, Floats sinks, Ints indices,
                     ffi::Buffer<ffi::PRED> mask, ffi::Result<Floats> out,
                     ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values,
                     std::string_view isa, int32_t format, float scale, float magnitude, float cap,
                     float epsilon, int64_t window, int64_t limit, bool value_norm) {
  const int64_t batch = positions.dimensions()[0], tokens = positions.dimensions()[1];
  const int64_t kv_heads = keys->dimensions()[1], head_size = keys->dimensions()[3];
  const int64_t heads = out->dimensions().back() / head_size, capacity = values->dimensions()[3];
  const int64_t first = std::clamp<int64_t>(*row.typed_data(), 0, keys->dimensions()[0] - batch);
  return with_kernels(isa, [&](const Kernels& kernels) {
    kernels.attention({Format(format),
                       batch,
                       tokens,
                       heads,
                       kv_heads,
                       head_size,
                       capacity,
                       limit,
                       qkv.typed_data(),
                       positions.typed_data(),
                       indices.typed_data(),
                       mask.element_count() ? mask.typed_data() : nullptr,
                       optional(frequencies),
                       int64_t(frequencies.element_count()),
                       optional(q_norm),
                       optional(k_norm),
                       optional(sinks),
                       value_norm,
                       int64_t(q_norm.element_count()) > head_size,
                       epsilon,
                       scale,
                       magnitude,
                       cap,
                       window,
                       keys->untyped_data(),
                       values->untyped_data(),
                       first,
                       out->typed_data()});
  });
}

// In place, as `attention` is.
ffi::Error move(ffi::AnyBuffer, ffi::AnyBuffer, Ints sources, Ints targets,
                ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values,
                std::string_view isa, int32_t format) {
  const auto sizes = keys->dimensions();
  return with_kernels(isa, [&](const Kernels& kernels) {
    kernels.move({Format(format), sizes[0], sources.dimensions()[1], sizes[1], sizes[3],
                  values->dimensions()[3], sources.typed_data(), targets.typed_data(),
                  keys->untyped_data(), values->untyped_data()});
  });
}

ffi::Error take_rows(Ints ids, ffi::AnyBuffer panels, Floats scales, ffi::Result<Floats> out,
                     std::string_view isa, int32_t format, int64_t outputs) {
  const Matrix matrix = matrix_of(format, panels, scales, outputs, out->dimensions().back());
  return with_kernels(isa, [&](const Kernels& kernels) {
    kernels.take_rows(matrix, ids.typed_data(), ids.element_count(), out->typed_data());
  });
}

// Each result is zeros, or a copy of its operand if there are operands.
ffi::Error sparse(ffi::RemainingArgs from, ffi::RemainingRets results) {
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer to = *results.get<ffi::AnyBuffer>(i).value();
    if (!clear_lazily(to.untyped_data(), to.size_bytes()))
      return ffi::Error(ffi::ErrorCode::kResourceExhausted, "a cache could not be mapped");
    if (!from.empty())
      copy_nonzero(from.get<ffi::AnyBuffer>(i)->untyped_data(), to.untyped_data(), to.size_bytes());
  }
  return ffi::Error::Success();
}

// In place: `runs` equal runs make up a row, and each one's start is copied from another row's.
// `where` holds the source row, the destination row, and the elements to copy of each run.
ffi::Error copy_row(ffi::AnyBuffer, Ints where, ffi::Result<ffi::AnyBuffer> array, int64_t runs) {
  const int64_t rows = array->dimensions()[0], run = array->size_bytes() / (rows * runs);
  const int64_t element = array->size_bytes() / array->element_count();
  const int64_t from = where.typed_data()[0], to = where.typed_data()[1];
  const int64_t bytes = std::clamp<int64_t>(where.typed_data()[2] * element, 0, run);
  if (std::min(from, to) < 0 || std::max(from, to) >= rows)
    return ffi::Error::InvalidArgument("the cache has no such row");
  char* data = static_cast<char*>(array->untyped_data());
  for (int64_t i = 0; from != to && i < runs; ++i)
    std::copy_n(data + (from * runs + i) * run, bytes, data + (to * runs + i) * run);
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_linear, linear, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<ffi::Buffer<ffi::PRED>>().Arg<ffi::AnyBuffer>().Arg<Floats>()
    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>()
    .Attr<std::string_view>("isa").Attr<int32_t>("format").Attr<int64_t>("inputs")
    .Attr<int32_t>("prologue").Attr<float>("epsilon").Attr<float>("after_epsilon")
    .Attr<float>("gain"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_rms_norm, rms_norm, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Ret<Floats>()
    .Attr<std::string_view>("isa").Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_experts, experts, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<ffi::Buffer<ffi::PRED>>().Arg<ffi::AnyBuffer>().Arg<Floats>()
    .Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
    .Arg<Floats>().Ret<Floats>()
    .Attr<std::string_view>("isa").Attr<int32_t>("up_format").Attr<int32_t>("down_format")
    .Attr<int64_t>("hidden")
    .Attr<int64_t>("chosen").Attr<bool>("normalized").Attr<int32_t>("activation")
    .Attr<float>("epsilon").Attr<float>("gain"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_delta_rule, delta_rule, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<Floats>()
    .Attr<std::string_view>("isa").Attr<int64_t>("key_heads").Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_attention, attention, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Ints>().Arg<Floats>()
    .Arg<Ints>().Arg<ffi::Buffer<ffi::PRED>>()
    .Ret<Floats>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>()
    .Attr<std::string_view>("isa").Attr<int32_t>("format").Attr<float>("scale")
    .Attr<float>("magnitude").Attr<float>("cap").Attr<float>("epsilon").Attr<int64_t>("window")
    .Attr<int64_t>("limit").Attr<bool>("value_norm"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_move, move, ffi::Ffi::Bind()
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Ints>().Arg<Ints>()
    .Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>()
    .Attr<std::string_view>("isa").Attr<int32_t>("format"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_take_rows, take_rows, ffi::Ffi::Bind()
    .Arg<Ints>().Arg<ffi::AnyBuffer>().Arg<Floats>().Ret<Floats>()
    .Attr<std::string_view>("isa").Attr<int32_t>("format").Attr<int64_t>("outputs"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_sparse, sparse, ffi::Ffi::Bind()
    .RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_copy_row, copy_row, ffi::Ffi::Bind()
    .Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<ffi::AnyBuffer>().Attr<int64_t>("runs"));
#pragma GCC visibility pop
// clang-format on

SPECJAX_EXPORT int specjax_ffi_version() { return XLA_FFI_API_MAJOR * 1000 + XLA_FFI_API_MINOR; }

SPECJAX_EXPORT void specjax_set_threads(int count) { set_thread_count(count); }

// Zero for an instruction set that cannot run here.
SPECJAX_EXPORT int specjax_panel_width(const char* isa) {
  const Kernels* kernels = find_kernels(isa);
  return kernels ? kernels->width : 0;
}

SPECJAX_EXPORT void specjax_pack(const char* isa, const void* const* rows, Format format,
                                 Format packed, void* panels, float* scales, int64_t outputs,
                                 int64_t inputs) {
  find_kernels(isa)->pack(rows, format, {packed, panels, scales, outputs, inputs});
}

}  // namespace specjax
