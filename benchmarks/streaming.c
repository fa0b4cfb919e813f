/* Feeds a signal to the export "net" in blocks, for streaming.py.

     ./streaming INPUT OUTPUT SAMPLES BLOCK    reads and writes raw float32, and prints the CPU seconds */

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

int main(int argc, char **argv) {
  if (argc != 5) return 2;
  const size_t samples = strtoul(argv[3], NULL, 10), block = strtoul(argv[4], NULL, 10);
  float *x = malloc(samples * sizeof *x), *y = malloc(samples * sizeof *y);
  FILE *input = fopen(argv[1], "rb"), *output = fopen(argv[2], "wb");
  if (!x || !y || !input || !output || fread(x, sizeof *x, samples, input) != samples) return 2;

  kiln_context context;
  kiln_tensor in = {x, {1, 1, (int64_t)block}}, out = in;
  int status = net_init(&context, NULL, 0);
  clock_t began = 0;
  for (int pass = 0; pass < 2; pass++) { /* the first one only touches the memory */
    net_reset(&context);
    began = clock();
    for (size_t at = 0; at < samples && status == KILN_OK; at += block) {
      in.data = x + at, out.data = y + at;
      status = net_run(&context, &in, &out);
    }
  }
  printf("%.6e\n", (double)(clock() - began) / CLOCKS_PER_SEC);
  if (status != KILN_OK) fprintf(stderr, "%s\n", context.message);
  net_release(&context);
  return status != KILN_OK || fwrite(y, sizeof *y, samples, output) != samples || fclose(output);
}
