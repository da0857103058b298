/* Opens the adapter with no environment, in a thread that outlives the first. */

void *transfer_a_word(void *first) {
    MUST(!pthread_join(*(pthread_t *)first, NULL));
    open_adapter();
    char word[16] = "done";
    struct ibv_mr *mr = ibv_reg_mr(pd, word, sizeof word, ALL_RIGHTS);
    MUST(mr && !transfer(create_pair(NULL, NULL).sender, IBV_WR_RDMA_WRITE, part(mr, 0, 8), part(mr, 8, 0)));
    puts(word + 8);
    exit(0);
}

int main(void) {
    static pthread_t first, second;
    first = pthread_self();
    MUST(!clearenv() && !pthread_create(&second, NULL, transfer_a_word, &first));
    pthread_exit(NULL);
}
