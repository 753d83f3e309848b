/* Uses pagewell from C, on host memory.
 *
 *   cargo build --release -p pagewell-ffi
 *   cc crates/pagewell-ffi/examples/host.c -Icrates/pagewell-ffi/include -Ltarget/release -lpagewell_ffi -o host
 *   LD_LIBRARY_PATH=target/release ./host
 */
#include <pagewell.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                                   \
  if (!(condition)) {                                                                       \
    fprintf(stderr, "line %d: %s\nlast error: %s\n", __LINE__, #condition, pagewell_last_error()); \
    exit(1);                                                                                \
  }

int main(void) {
  pagewell_manager *memory = NULL;
  EXPECT(pagewell_create_host("limt = 1", &memory) == PAGEWELL_INVALID_CONFIG);
  printf("%s\n", pagewell_last_error());
  EXPECT(pagewell_create_host("limit = \"64MiB\"", &memory) == PAGEWELL_OK);

  void *weights, *scratch, *more;
  pagewell_options options = {.align = 4096, .persistent = 1, .label = "weights"};
  EXPECT(pagewell_alloc_with(memory, 40 << 20, NULL, &options, sizeof options, &weights) == PAGEWELL_OK);
  EXPECT(pagewell_alloc(memory, 1000, NULL, &scratch) == PAGEWELL_OK);
  EXPECT((uintptr_t)weights % 4096 == 0);
  memset(weights, 7, 40 << 20);
  memset(scratch, 9, 1000);

  EXPECT(pagewell_alloc(memory, 40 << 20, NULL, &more) == PAGEWELL_OUT_OF_MEMORY);
  printf("%s\n", pagewell_last_error());
  EXPECT(pagewell_alloc(memory, SIZE_MAX, NULL, &more) == PAGEWELL_TOO_LARGE);

  EXPECT(pagewell_free(memory, scratch) == PAGEWELL_OK);
  EXPECT(pagewell_free(memory, scratch) == PAGEWELL_UNKNOWN_POINTER);
  EXPECT(pagewell_free(memory, (char *)weights + 1) == PAGEWELL_UNKNOWN_POINTER);
  EXPECT(pagewell_use_on_stream(memory, scratch, NULL) == PAGEWELL_UNKNOWN_POINTER);
  EXPECT(pagewell_alloc(NULL, 1, NULL, &more) == PAGEWELL_INVALID_ARGUMENT);
  EXPECT(pagewell_alloc(memory, 1, NULL, NULL) == PAGEWELL_INVALID_ARGUMENT);
  struct { pagewell_options known; uint64_t later; } newer = {options, 1};
  EXPECT(pagewell_alloc_with(memory, 1, NULL, &newer.known, sizeof newer, &more) == PAGEWELL_INVALID_ARGUMENT);
  EXPECT(((char *)weights)[(40 << 20) - 1] == 7);

  char *table;
  EXPECT(pagewell_summary(memory, &table) == PAGEWELL_OK);
  printf("%s\n", table);
  pagewell_free_text(table);

  pagewell_usage usage;
  EXPECT(pagewell_free(memory, weights) == PAGEWELL_OK);
  EXPECT(pagewell_trim(memory) == PAGEWELL_OK);
  EXPECT(pagewell_get_usage(memory, &usage, sizeof usage) == PAGEWELL_OK);
  EXPECT(usage.bytes_reserved == 0 && usage.peak_bytes_in_use == (40 << 20) + 1000);
  EXPECT(pagewell_destroy(memory) == PAGEWELL_OK);
  return 0;
}
