/* The buffers that a vendor library fills. The job's own threads request them, so the pool is lock-free.
 * They come from malloc, because a profiler that takes over the library receives them and may free them. */
#include "tap.h"

#include <stdlib.h>

void *pool_allocate_buffer(struct buffer_pool *pool) {
    void *buffer = NULL;
    for (size_t index = 0; index < ARRAY_LENGTH(pool->free_buffers) && !buffer; index++)
        buffer = atomic_exchange(&pool->free_buffers[index], NULL);
    if (!buffer)
        buffer = malloc(pool->buffer_size);
    if (buffer)
        pool->in_use_count++;
    return buffer;
}

void pool_release_buffer(struct buffer_pool *pool, void *buffer, size_t size) {
    if (!buffer || size != pool->buffer_size)
        return;
    pool->in_use_count--;
    for (size_t index = 0; index < ARRAY_LENGTH(pool->free_buffers) && buffer; index++)
        buffer = atomic_exchange(&pool->free_buffers[index], buffer);
    free(buffer);
}
