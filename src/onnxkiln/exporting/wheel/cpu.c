/* The names of the levels that this CPU and its system can run, with spaces between them. A level needs every
   instruction that the compiler may use for it, and a virtual machine may hide any one. */

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };

static int has(unsigned leaf, unsigned subleaf, int part, unsigned bits) {
  unsigned parts[4];
  const int is_known = __get_cpuid_count(leaf, subleaf, &parts[EAX], &parts[EBX], &parts[ECX], &parts[EDX]);
  return is_known && (parts[part] & bits) == bits;
}

/* Whether the system saves these registers when it switches threads. */
static int saves(unsigned registers) {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & registers) == registers;
}

const char *kiln_cpu_levels(void) {
  enum { YMM = 0x06, ZMM = 0xE6 };
  const unsigned v2 = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B;
  const unsigned v3 = bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE;
  const unsigned v4 = bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL;
  if (!has(1, 0, ECX, v2 | v3) || !has(7, 0, EBX, bit_AVX2 | bit_BMI | bit_BMI2) ||
      !has(0x80000001, 0, ECX, bit_LZCNT | bit_LAHF_LM) || !saves(YMM))
    return "generic";
  const int avx_vnni = has(7, 1, EAX, bit_AVXVNNI);
  if (!has(7, 0, EBX, v4) || !saves(ZMM)) return avx_vnni ? "generic avx2 avx2-vnni" : "generic avx2";
  if (!has(7, 0, ECX, bit_AVX512VNNI)) return "generic avx2 avx512";
  return avx_vnni ? "generic avx2 avx2-vnni avx512 avx512-vnni" : "generic avx2 avx512 avx512-vnni";
}

#else

#if defined(__APPLE__)
static int has_dot_products(void) { return 1; } /* since the M1 */
#elif defined(_WIN32)
#include <windows.h>
static int has_dot_products(void) { return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE); }
#else
#include <sys/auxv.h>
static int has_dot_products(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif

const char *kiln_cpu_levels(void) { return has_dot_products() ? "neon neon-dot" : "neon"; }

#endif
