/* Finds a vendor library. The job's own copy is preferred, because its version matches the job. */
#include "tap.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>

struct library_search {
    const char *prefix;
    char path[PATH_MAX];
};

static int match_loaded_object(struct dl_phdr_info *object, size_t size, void *data) {
    struct library_search *search = data;
    if (strncmp(basename(object->dlpi_name), search->prefix, strlen(search->prefix)))
        return 0;
    snprintf(search->path, sizeof search->path, "%s", object->dlpi_name);
    return 1;
}

/* It opens the library by path, because Python loads with RTLD_LOCAL, which hides global symbols. */
void *library_get_loaded(const char *prefix) {
    struct library_search search = {.prefix = prefix};
    if (!dl_iterate_phdr(match_loaded_object, &search))
        return NULL;
    return dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
}

static void *open_in_directory(const char *directory, int directory_length, const char *subdirectory,
                               const char *const *file_names) {
    void *library = NULL;
    char path[PATH_MAX];
    for (; *file_names && !library; file_names++) {
        int path_length =
            snprintf(path, sizeof path, "%.*s%s%s", directory_length, directory, subdirectory, *file_names);
        if (path_length < (int)sizeof path)
            library = dlopen(path, RTLD_LAZY);
    }
    return library;
}

/* Tries the loaded libraries, the directories near `sibling_prefix` (a loaded library of the same toolkit),
 * the linker's search path, and TASKTAP_LIBRARY_PATH. */
void *library_find(const char *prefix, const char *const *file_names, const char *sibling_prefix) {
    static const char *const relative_directories[] = {"", "../../cuda_cupti/lib/", "../extras/CUPTI/lib64/"};
    void *library = library_get_loaded(prefix);
    struct library_search sibling = {.prefix = sibling_prefix};
    if (!library && dl_iterate_phdr(match_loaded_object, &sibling)) {
        int directory_length = basename(sibling.path) - sibling.path;
        for (size_t index = 0; index < ARRAY_LENGTH(relative_directories) && !library; index++)
            library =
                open_in_directory(sibling.path, directory_length, relative_directories[index], file_names);
    }
    if (!library)
        library = open_in_directory("", 0, "", file_names);
    const char *directory = secure_getenv("TASKTAP_LIBRARY_PATH");
    while (directory && *directory && !library) {
        size_t directory_length = strcspn(directory, ":");
        library = directory_length ? open_in_directory(directory, directory_length, "/", file_names) : NULL;
        directory += directory_length;
        if (*directory == ':')
            directory++;
    }
    dlerror(); /* Clear the error, so that the job's next dlerror() does not return it. */
    return library;
}
