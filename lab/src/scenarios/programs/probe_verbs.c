/* Prints what verbs do, right and wrong. Linux on the same model must print the same. */

#define LEN 400000
/* For calls that return an error number, and for those that return null. */
#define CODE(call) printf("%s: %s\n", #call, strerror(abs(call)))
#define MADE(call) printf("%s: %s\n", #call, (call) ? "made" : strerror(errno))
#define STATUS(call) printf("%s: %s\n", #call, ibv_wc_status_str(call))
#define VALUE(value) printf("%s = %lld\n", #value, (long long)(value))

char *bytes;
struct ibv_mr *mr;
const struct ibv_sge none;

void attributes(void) {
    struct ibv_device_attr device;
    __be16 pkey;
    MUST(!ibv_query_device(context, &device) && !ibv_query_pkey(context, 1, 0, &pkey));
    printf("firmware %s, vendor %#x, part %d\n", device.fw_ver, device.vendor_id, device.vendor_part_id);
    VALUE(device.max_qp_wr), VALUE(device.max_sge), VALUE(device.max_cqe), VALUE(device.max_qp_rd_atom);
    VALUE(device.max_srq_wr), VALUE(device.max_srq_sge), VALUE(device.atomic_cap), VALUE(device.phys_port_cnt);
    VALUE(ntohs(pkey)), VALUE(port.state), VALUE(port.phys_state), VALUE(port.max_msg_sz);
    VALUE(port.max_vl_num), VALUE(port.link_layer);
    VALUE(port.active_mtu), VALUE(port.gid_tbl_len), VALUE(port.pkey_tbl_len);
}

void wrong_calls(void) {
    struct ibv_port_attr other;
    CODE(ibv_query_port(context, 2, &other));
    char *gone = map_pages(8192), *fixed = map_pages(4096);
    MUST(!munmap(gone + 4096, 4096) && !mprotect(fixed, 4096, PROT_READ));
    MADE(ibv_reg_mr(pd, gone, 8192, 0));
    MADE(ibv_reg_mr(pd, fixed, 4096, IBV_ACCESS_LOCAL_WRITE));
    MADE(ibv_reg_mr(pd, fixed, 4096, IBV_ACCESS_REMOTE_READ));
    MADE(ibv_reg_mr(pd, bytes, 64, IBV_ACCESS_REMOTE_WRITE));
    MADE(ibv_create_cq(context, 0, NULL, NULL, 0));
    MADE(ibv_create_cq(context, 4, NULL, NULL, 1000));
    MADE(ibv_create_ah(pd, &(struct ibv_ah_attr){.dlid = 1, .port_num = 2}));

    struct ibv_cq *cq = ibv_create_cq(context, 5, NULL, NULL, 0);
    CODE(ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){ IBV_CQ_ATTR_MODERATE, { 16, 4095 } }));
    CODE(ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){ IBV_CQ_ATTR_MODERATE, { 16, 4096 } }));
    CODE(ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){ 0, { 16, 100 } }));
    struct ibv_qp *qp = create_qp(IBV_QPT_RC, cq, NULL);
    VALUE(cq->cqe);
    CODE(ibv_destroy_cq(cq));
    CODE(ibv_dealloc_pd(pd));
    struct ibv_qp_attr to = {.qp_state = IBV_QPS_RTS, .port_num = 1};
    const int init = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    CODE(ibv_modify_qp(qp, &to, IBV_QP_STATE));
    to.qp_state = IBV_QPS_INIT;
    CODE(ibv_modify_qp(qp, &to, init & ~IBV_QP_PORT));
    CODE(ibv_modify_qp(qp, &to, init | IBV_QP_QKEY));
    to.pkey_index = 5000;
    CODE(ibv_modify_qp(qp, &to, init));
    CODE(ibv_attach_mcast(qp, &own.grh.dgid, 0xc000));
    CODE(ibv_destroy_qp(qp));
    CODE(ibv_destroy_cq(cq));
}

void transfers(void) {
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct pair pair = create_pair(channel, NULL);
    struct ibv_qp_attr is;
    struct ibv_qp_init_attr made;
    MUST(!ibv_query_qp(pair.sender, &is, IBV_QP_STATE | IBV_QP_CAP, &made));
    VALUE(is.qp_state), VALUE(is.path_mtu), VALUE(is.timeout), VALUE(is.retry_cnt), VALUE(is.max_rd_atomic);
    VALUE(is.qp_access_flags), VALUE(is.cap.max_recv_wr), VALUE(is.cap.max_inline_data), VALUE(made.sq_sig_all);

    for (int at = 0; at < LEN; at++)
        bytes[at] = at % 251;
    STATUS(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 1, LEN - 1), part(mr, LEN + 5, 0)));
    STATUS(transfer(pair.sender, IBV_WR_RDMA_READ, part(mr, 2 * LEN + 9, LEN - 1), part(mr, LEN + 5, 0)));
    VALUE(memcmp(bytes + 1, bytes + 2 * LEN + 9, LEN - 1));
    *(uint64_t *)bytes = 40;
    STATUS(transfer(pair.sender, IBV_WR_ATOMIC_FETCH_AND_ADD, part(mr, 8, 8), part(mr, 0, 0)));
    VALUE(((uint64_t *)bytes)[0]), VALUE(((uint64_t *)bytes)[1]);

    struct ibv_cq *cq;
    void *cq_context;
    post_receive(pair.receiver, part(mr, LEN, LEN));
    MUST(!ibv_req_notify_cq(pair.receiver->recv_cq, 0));
    VALUE(is_readable(channel->fd, 0));
    STATUS(transfer(pair.sender, IBV_WR_SEND_WITH_IMM, part(mr, 3, 70000), none));
    MUST(!ibv_get_cq_event(channel, &cq, &cq_context));
    ibv_ack_cq_events(cq, 1);
    struct ibv_wc wc = completion(pair.receiver);
    VALUE(wc.opcode), VALUE(wc.byte_len), VALUE(ntohl(wc.imm_data)), VALUE(memcmp(bytes + 3, bytes + LEN, 70000));

    /* An event that is never read goes with its CQ. */
    post_receive(pair.receiver, part(mr, LEN, 8));
    MUST(!ibv_req_notify_cq(pair.receiver->recv_cq, 0));
    STATUS(transfer(pair.sender, IBV_WR_SEND, part(mr, 0, 8), none));
    VALUE(is_readable(channel->fd, PATIENCE_MS));
    destroy_pair(pair);
    VALUE(is_readable(channel->fd, 0));
    CODE(ibv_destroy_comp_channel(channel));
}

void print_event(void) {
    struct ibv_async_event event;
    MUST(is_readable(context->async_fd, PATIENCE_MS) && !ibv_get_async_event(context, &event));
    printf("event: %s\n", ibv_event_type_str(event.event_type));
    ibv_ack_async_event(&event);
}

void failures(void) {
    struct ibv_sge wrong_key = part(mr, 0, 100);
    wrong_key.lkey ^= 0x4001;
    struct pair pair = create_pair(NULL, NULL);
    STATUS(transfer(pair.sender, IBV_WR_RDMA_WRITE, wrong_key, part(mr, 0, 0)));
    STATUS(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 100), part(mr, 0, 0)));
    destroy_pair(pair), pair = create_pair(NULL, NULL);
    STATUS(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 100), wrong_key));
    print_event();
    destroy_pair(pair), pair = create_pair(NULL, NULL);
    STATUS(transfer(pair.sender, IBV_WR_RDMA_READ, part(mr, 0, 100), part(mr, mr->length - 99, 0)));
    print_event();
    destroy_pair(pair), pair = create_pair(NULL, NULL);
    STATUS(transfer(pair.sender, IBV_WR_SEND, part(mr, 0, 100), none));
    destroy_pair(pair), pair = create_pair(NULL, NULL);
    post_receive(pair.receiver, part(mr, 200, 99));
    post_receive(pair.receiver, part(mr, 200, 99));
    STATUS(transfer(pair.sender, IBV_WR_SEND, part(mr, 0, 100), none));
    STATUS(completion(pair.receiver).status);
    STATUS(completion(pair.receiver).status);
    destroy_pair(pair);
}

void shared_receives(void) {
    struct ibv_srq_init_attr wanted = {.attr = {.max_wr = 5, .max_sge = 1}};
    struct ibv_srq *srq = ibv_create_srq(pd, &wanted);
    MUST(srq);
    struct pair pair = create_pair(NULL, srq);
    for (int count = 0; count < 3; count++)
        post_receive(pair.receiver, part(mr, 0, 8));
    struct ibv_srq_attr limit = {.srq_limit = 3};
    CODE(ibv_modify_srq(srq, &limit, IBV_SRQ_LIMIT));
    CODE(ibv_query_srq(srq, &limit));
    VALUE(limit.max_wr), VALUE(limit.srq_limit);
    STATUS(transfer(pair.sender, IBV_WR_SEND, part(mr, 8, 8), none));
    print_event();
    CODE(ibv_modify_qp(pair.receiver, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    print_event();
    CODE(ibv_destroy_srq(srq));
    destroy_pair(pair);
    CODE(ibv_destroy_srq(srq));
}

void children(void) {
    struct pair pair = create_pair(NULL, NULL);
    int go[2], status;
    MUST(!pipe(go));
    memset(bytes, 0, 200);
    fflush(stdout);
    if (fork() == 0) {
        MUST(read(go[0], &status, 1) == 1);
        printf("the child sees %d\n", bytes[100]);
        MADE(ibv_create_comp_channel(context));
        open_adapter();
        MUST(mr = ibv_reg_mr(pd, bytes, 200, ALL_RIGHTS));
        STATUS(transfer(create_pair(NULL, NULL).sender, IBV_WR_RDMA_WRITE, part(mr, 0, 8), part(mr, 100, 0)));
        fflush(stdout);
        execl("/bin/true", "true", NULL);
    }
    bytes[0] = 7;
    MUST(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 8), part(mr, 100, 0)) == IBV_WC_SUCCESS);
    MUST(write(go[1], "", 1) == 1 && wait(&status) > 0);
    VALUE(status), VALUE(bytes[100]);
    STATUS(transfer(pair.sender, IBV_WR_RDMA_READ, part(mr, 50, 8), part(mr, 100, 0)));
    VALUE(bytes[50]);
    destroy_pair(pair);
}

void *add_in_a_thread(void *slot) {
    for (int round = 0; round < 5; round++) {
        struct pair pair = create_pair(NULL, NULL);
        for (int count = 0; count < 20; count++)
            MUST(!transfer(pair.sender, IBV_WR_ATOMIC_FETCH_AND_ADD, part(mr, (size_t)slot, 8), part(mr, 0, 0)));
        destroy_pair(pair);
    }
    return NULL;
}

void threads(void) {
    pthread_t threads[4];
    *(uint64_t *)bytes = 0;
    for (size_t at = 0; at < 4; at++)
        MUST(!pthread_create(&threads[at], NULL, add_in_a_thread, (void *)(8 + 8 * at)));
    for (size_t at = 0; at < 4; at++)
        pthread_join(threads[at], NULL);
    VALUE(*(uint64_t *)bytes);
}

void allocate_in_a_handler(int number) {
    MUST(!ibv_dealloc_pd(ibv_alloc_pd(context)));
    bytes[0] = 1;
}

void *allocate_record(struct ibv_pd *pd, void *arena, size_t len, size_t alignment, uint64_t kind) {
    return len > 64 ? IBV_ALLOCATOR_USE_DEFAULT : (char *)arena + 2048;
}

void free_record(struct ibv_pd *pd, void *arena, void *record, uint64_t kind) {}

void awkward_programs(void) {
    /* A handler comes in the middle of a call. */
    bytes[0] = 0;
    signal(SIGALRM, allocate_in_a_handler);
    ualarm(20000, 0);
    for (struct ibv_port_attr now; !*(volatile char *)bytes;)
        MUST(!ibv_query_port(context, 1, &now));

    /* A mapping grows where it is. */
    char *growing = map_pages(8192);
    MUST(!munmap(growing + 4096, 4096));
    struct ibv_mr *region = ibv_reg_mr(pd, growing, 4096, ALL_RIGHTS);
    VALUE(mremap(growing, 4096, 8192, MREMAP_MAYMOVE) == growing);
    struct pair pair = create_pair(NULL, NULL);
    STATUS(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 8), part(region, 0, 0)));
    VALUE(growing[0]);

    /* A doorbell record lies among the program's own data. */
    char *arena = strcpy(map_pages(4096), "kept");
    struct ibv_pd *plain = pd;
    MUST(pd = ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){
                  .pd = pd, .alloc = allocate_record, .free = free_record, .pd_context = arena,
                  .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT}));
    CODE(ibv_destroy_qp(create_qp(IBV_QPT_RC, pair.sender->send_cq, NULL)));
    puts(arena);
    pd = plain;

    /* Every descriptor is in use. */
    struct rlimit usual;
    MUST(!getrlimit(RLIMIT_NOFILE, &usual) && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, usual.rlim_max}));
    while (dup(0) >= 0)
        continue;
    destroy_pair(pair);
    CODE(ibv_dereg_mr(region));
    MUST(!setrlimit(RLIMIT_NOFILE, &usual));
}

void probe_verbs(void) {
    open_adapter();
    bytes = malloc(4 * LEN);
    MUST(mr = ibv_reg_mr(pd, bytes, 4 * LEN, ALL_RIGHTS));
    attributes(), wrong_calls(), transfers(), failures(), shared_receives(), children(), threads();
}
