/* Does what no program should, each thing by its name. It prints "done" if it is still served. */

#include <dlfcn.h>
#include <malloc.h>

#define LEN (1 << 20)

/* What takes the place of registered memory is never written. */
void unmap(void) {
    char *source = map_pages(LEN), *target = map_pages(LEN);
    struct ibv_mr *from = ibv_reg_mr(pd, source, LEN, 0), *to = ibv_reg_mr(pd, target, LEN, ALL_RIGHTS);
    MUST(from && to && !munmap(target + LEN / 2, LEN / 2));
    MUST(mmap(target + LEN / 2, LEN / 2, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE,
              -1, 0) != MAP_FAILED);
    memset(source, 1, LEN);
    struct pair pair = create_pair(NULL, NULL);
    MUST(!transfer(pair.sender, IBV_WR_RDMA_WRITE, part(from, 0, LEN / 2), part(to, 0, 0)));
    printf("%s\n", ibv_wc_status_str(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(from, 0, LEN), part(to, 0, 0))));
    MUST(!memchr(target, 0, LEN / 2) && !memchr(target + LEN / 2, 1, LEN / 2));
    MUST(!ibv_dereg_mr(to));
}

/* The same for a System V segment. */
void detach(void) {
    int segment = shmget(IPC_PRIVATE, LEN, 0600);
    char *target = shmat(segment, NULL, 0), *source = memset(map_pages(LEN), 1, LEN);
    MUST(!shmctl(segment, IPC_RMID, NULL));
    struct ibv_mr *from = ibv_reg_mr(pd, source, LEN, 0), *to = ibv_reg_mr(pd, target, LEN, ALL_RIGHTS);
    struct pair pair = create_pair(NULL, NULL);
    MUST(from && to && !shmdt(target));
    MUST(mmap(target, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == target);
    MUST(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(from, 0, 8), part(to, LEN - 8, 0)) == IBV_WC_REM_ACCESS_ERR);
    MUST(!memchr(target, 1, LEN));
}

/* The same for blocks that the C library unmaps by itself. One that it keeps stays registered. */
void release(void) {
    MUST(mallopt(M_MMAP_THRESHOLD, LEN / 2));
    char *source = memset(map_pages(LEN), 1, LEN);
    struct ibv_mr *from = ibv_reg_mr(pd, source, LEN, 0);
    for (int way = 0; way < 3; way++) {
        char *block = way == 1 ? aligned_alloc(1 << 16, LEN) : malloc(LEN);
        struct ibv_mr *to = ibv_reg_mr(pd, block, LEN, ALL_RIGHTS);
        struct pair pair = create_pair(NULL, NULL);
        char *half = (char *)(((uintptr_t)block + LEN / 2) & ~4095ul);
        MUST(!realloc(block, PTRDIFF_MAX));
        MUST(from && to && !transfer(pair.sender, IBV_WR_RDMA_WRITE, part(from, 0, LEN), part(to, 0, 0)));
        MUST(!memchr(block, 0, LEN));
        if (way == 2)
            MUST((block = realloc(block, LEN / 4)) != to->addr && !memchr(block, 0, LEN / 4));
        else
            free(block);
        MUST(mmap(half, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == half);
        MUST(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(from, 0, 8), part(to, half - (char *)to->addr, 0)) ==
             IBV_WC_REM_ACCESS_ERR);
        MUST(!half[0]);
    }
    struct pair pair = create_pair(NULL, NULL);
    char *kept = malloc(LEN / 16);
    struct ibv_mr *cached = ibv_reg_mr(pd, kept, LEN / 16, ALL_RIGHTS);
    free(kept);
    MUST(cached && (kept = calloc(1, LEN / 16)) == cached->addr);
    MUST(!transfer(pair.sender, IBV_WR_RDMA_WRITE, part(from, 0, LEN / 16), part(cached, 0, 0)));
    MUST(!memchr(kept, 0, LEN / 16));
}

/* Pages that are protected after their registration stay within reach, as pinned ones do. */
void protect(void) {
    char *source = memset(map_pages(LEN), 1, LEN), *target = map_pages(LEN);
    struct ibv_mr *from = ibv_reg_mr(pd, source, LEN, 0), *to = ibv_reg_mr(pd, target, LEN, ALL_RIGHTS);
    struct pair pair = create_pair(NULL, NULL);
    MUST(from && to && !mprotect(target + 5 * 4096, LEN / 2, PROT_READ));
    MUST(!transfer(pair.sender, IBV_WR_RDMA_WRITE, part(from, 0, LEN), part(to, 0, 0)) && !memchr(target, 0, LEN));
}

/* Commands of both files whose headers are sound, and whose bodies are small numbers or noise. */
void commands(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct ibv_context *other = ibv_open_device(context->device);
    MUST(channel && other && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    static uint64_t response[512];
    int served = 0;
    for (int round = 0; round < 4000; round++) {
        uint32_t words[80];
        for (int at = 0; at < 80; at++)
            words[at] = rand() % 8 ? rand() % 3 : rand();
        words[0] = rand() % (round % 2 ? 24 : 42);
        words[1] = (round % 2 ? sizeof words - 8 : 80) | 400 << 16;
        *(uint64_t *)&words[rand() % 4 ? 2 : 4] = (uintptr_t)response;
        served += write(round % 2 ? channel->fd : other->cmd_fd, words, sizeof words) > 0;
    }
    MUST(served > 0 && served < 4000);
}

/* Noise in every ring, record and doorbell page, as from a wild pointer. */
void rings(void) {
    if (fork() == 0) {
        open_adapter();
        create_pair(NULL, NULL), create_pair(ibv_create_comp_channel(context), NULL);
        FILE *maps = fopen("/proc/self/maps", "r");
        char line[512];
        unsigned char *start, *end;
        int found = 0;
        for (int round = 0; round < 20; round++, rewind(maps), usleep(60000))
            while (fgets(line, sizeof line, maps))
                if (strstr(line, "ferrib-ring") || strstr(line, "ferrib-doorbells"))
                    for (found += sscanf(line, "%p-%p", &start, &end); start < end; start++)
                        *start = rand();
        _exit(!found);
    }
    int status;
    MUST(wait(&status) > 0 && status == 0);
}

/* A program that stops in the middle of its calls, and then dies there. */
void stop(void) {
    for (int round = 0; round < 10; round++) {
        pid_t child = fork();
        if (child == 0)
            for (open_adapter();; destroy_pair(create_pair(NULL, NULL)))
                ibv_reg_mr(pd, map_pages(4096), 4096, ALL_RIGHTS);
        usleep(20000 + 3000 * round);
        kill(child, SIGSTOP);
        destroy_pair(create_pair(NULL, NULL));
        MUST(!kill(child, SIGKILL) && wait(NULL) == child);
    }
}

int main(int count, char **arguments) {
    const char *names[] = {"unmap", "detach", "release", "protect", "commands", "rings", "stop"};
    void (*misuses[])(void) = {unmap, detach, release, protect, commands, rings, stop};
    /* `dlerror` is the first to call `realloc`. */
    MUST(!dlopen("libabsent.so", RTLD_NOW) && strstr(dlerror(), "libabsent.so: cannot open") && !dlerror());
    int chosen = 0;
    while (strcmp(arguments[count - 1], names[chosen]))
        MUST(++chosen < 7);
    if (misuses[chosen] == rings) {
        /* Before this process has any, since a child shares them. */
        rings();
        open_adapter();
    } else {
        open_adapter();
        misuses[chosen]();
    }
    char word[16] = "done";
    struct ibv_mr *mr = ibv_reg_mr(pd, word, sizeof word, ALL_RIGHTS);
    MUST(mr && !transfer(create_pair(NULL, NULL).sender, IBV_WR_RDMA_WRITE, part(mr, 0, 8), part(mr, 8, 0)));
    puts(word + 8);
}
