// Binds a function whose source file wrappers/nvcc.py left uncompiled, at its first call.
#include <cstdio>
#include <cstdlib>

namespace {

using Resolver = void* (*)(const char* symbol, const char* folder);
Resolver resolver = nullptr;

struct Deferred {
  void* address;
  const char* symbol;
  const char* folder;
};

}  // namespace

extern "C" {

void guard_set_resolver(Resolver function) { resolver = function; }

void* guard_resolve(Deferred* function) {
  if (!function->address && resolver) {
    function->address = resolver(function->symbol, function->folder);
  }
  if (!function->address) {
    // There is no way to return an error to a caller that expects the function itself.
    std::fprintf(stderr, "vllm-guard: could not compile %s\n", function->symbol);
    std::_Exit(GUARD_COMPILE_FAILED_STATUS);
  }
  return function->address;
}
}

#ifdef __x86_64__
// Entered by a jump with a Deferred in %r11. Keeps the argument registers and the stack.
asm(R"(
  .text
  .globl guard_call_deferred
  .type guard_call_deferred, @function
guard_call_deferred:
  .cfi_startproc
  .irp register, rdi, rsi, rdx, rcx, r8, r9
  push %\register
  .cfi_adjust_cfa_offset 8
  .endr
  sub $136, %rsp
  .cfi_adjust_cfa_offset 136
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movups %xmm\n, \n*16(%rsp)
  .endr
  mov %r11, %rdi
  call guard_resolve@PLT
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movups \n*16(%rsp), %xmm\n
  .endr
  add $136, %rsp
  .cfi_adjust_cfa_offset -136
  .irp register, r9, r8, rcx, rdx, rsi, rdi
  pop %\register
  .cfi_adjust_cfa_offset -8
  .endr
  jmp *%rax
  .cfi_endproc
)");
#endif
