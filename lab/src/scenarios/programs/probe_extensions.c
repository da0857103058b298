/* The same for the verbs that not every adapter has. */

void windows(enum ibv_mw_type type) {
    struct pair pair = create_pair(NULL, NULL);
    struct ibv_mr *under = ibv_reg_mr(pd, bytes + 8192, 8192, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    struct ibv_mw *window = ibv_alloc_mw(pd, type);
    MUST(under && window);
    struct ibv_mw_bind_info range = {under, (uintptr_t)under->addr + 100, 5000, IBV_ACCESS_REMOTE_WRITE};
    struct ibv_send_wr bind = {.opcode = IBV_WR_BIND_MW, .bind_mw = {window, ibv_inc_rkey(window->rkey), range}}, *bad;
    if (type == IBV_MW_TYPE_1)
        CODE(ibv_bind_mw(pair.receiver, window, &(struct ibv_mw_bind){.bind_info = range}));
    else
        CODE(ibv_post_send(pair.receiver, &bind, &bad));
    struct ibv_wc wc = completion(pair.receiver);
    VALUE(wc.status), VALUE(wc.opcode);
    struct ibv_sge remote = {range.addr, 0, bind.bind_mw.rkey};
    memset(bytes, type, 5000);
    MUST(!transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 5000), remote));
    MUST(!memcmp(bytes, (char *)range.addr, 5000));
    /* Only the first type works on other QPs. */
    struct pair other = create_pair(NULL, NULL);
    MUST(transfer(other.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 1), remote) ==
         (type == IBV_MW_TYPE_1 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR));
    destroy_pair(other);
    if (type == IBV_MW_TYPE_2) {
        post_receive(pair.receiver, part(mr, 0, 0));
        struct ibv_send_wr end = {.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = remote.lkey};
        MUST(!ibv_post_send(pair.sender, &end, &bad));
        wc = completion(pair.receiver);
        MUST(wc.wc_flags & IBV_WC_WITH_INV && wc.invalidated_rkey == remote.lkey);
        MUST(!completion(pair.sender).status);
    }
    /* The first is too long, and the second has been invalidated. */
    MUST(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, type == IBV_MW_TYPE_1 ? 5001 : 1), remote) == IBV_WC_REM_ACCESS_ERR);
    CODE(ibv_dealloc_mw(window));
    CODE(ibv_dereg_mr(under));
    destroy_pair(pair);
}

void reregistration(void) {
    struct pair pair = create_pair(NULL, NULL);
    struct ibv_pd *other = ibv_alloc_pd(context);
    char *first = map_pages(4096), *second = map_pages(8192);
    struct ibv_mr *region = ibv_reg_mr(other, first, 4096, IBV_ACCESS_LOCAL_WRITE), *fixed = ibv_reg_mr(pd, first, 1, 0);
    MUST(region && fixed);
    VALUE(ibv_rereg_mr(fixed, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE)), VALUE(errno);
    memset(bytes, 7, 8192);
    VALUE(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS, pd, NULL, 0, ALL_RIGHTS));
    CODE(ibv_dealloc_pd(other));
    MUST(!transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 4096), part(region, 0, 0)));
    VALUE(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, second, 8192, 0));
    MUST(!transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 8192), part(region, 0, 0)));
    MUST(first[4095] == 7 && second[8191] == 7);
    VALUE(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE));
    VALUE(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
    MUST(transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 1), part(region, 0, 0)) == IBV_WC_REM_ACCESS_ERR);
    CODE(ibv_dereg_mr(region));
    destroy_pair(pair);
}

/* Completions wait in the queue while it grows and shrinks. */
void resizing(void) {
    struct pair pair = create_pair(NULL, NULL);
    struct ibv_cq *cq = pair.receiver->recv_cq;
    const int sizes[] = {4000, 9000, 15, 100};
    for (int round = 0; round < 4; round++) {
        for (int len = 1; len <= 10; len++) {
            post_receive(pair.receiver, part(mr, 4096, 100));
            MUST(!transfer(pair.sender, IBV_WR_SEND, part(mr, 0, len), none));
        }
        CODE(ibv_resize_cq(cq, 3));
        MUST(!ibv_resize_cq(cq, sizes[round]));
        VALUE(cq->cqe);
        for (int len = 1; len <= 10; len++)
            MUST(completion(pair.receiver).byte_len == len);
    }
    destroy_pair(pair);
}

void timestamps(void) {
    struct ibv_device_attr_ex device;
    MUST(!ibv_query_device_ex(context, NULL, &device));
    VALUE(device.hca_core_clock), VALUE(device.completion_timestamp_mask);
    VALUE(device.orig_attr.device_cap_flags &
          (IBV_DEVICE_XRC | IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B));
    struct ibv_cq_ex *cq = ibv_create_cq_ex(
        context, &(struct ibv_cq_init_attr_ex){.cqe = 4, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP});
    MUST(cq);
    struct ibv_qp *qp = create_qp(IBV_QPT_RC, ibv_cq_ex_to_cq(cq), NULL);
    connect_qp(qp, qp->qp_num);
    uint64_t ticks[2];
    for (int at = 0; at < 2; at++) {
        struct ibv_send_wr write = {.opcode = IBV_WR_RDMA_WRITE}, *bad;
        MUST(!usleep(20000) && !ibv_post_send(qp, &write, &bad));
        for (time_t deadline = time(NULL) + PATIENCE_MS / 1000; ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});)
            MUST(time(NULL) < deadline);
        ticks[at] = ibv_wc_read_completion_ts(cq);
        ibv_end_poll(cq);
    }
    uint64_t milliseconds = (ticks[1] - ticks[0]) / device.hca_core_clock;
    MUST(milliseconds >= 20 && milliseconds < PATIENCE_MS);
    MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
}

struct ibv_xrcd *open_domain(struct ibv_context *in, int fd, int flags) {
    return ibv_open_xrcd(in, &(struct ibv_xrcd_init_attr){IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags});
}

struct ibv_srq *create_xrc_srq(struct ibv_xrcd *domain, struct ibv_cq *cq) {
    return ibv_create_srq_ex(context, &(struct ibv_srq_init_attr_ex){
        .attr = {8, 1}, .srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = domain, .cq = cq,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ});
}

enum ibv_wc_status send_to_srq(struct ibv_qp *qp, struct ibv_srq *srq, enum ibv_wr_opcode opcode, uint32_t len) {
    struct ibv_sge local = part(mr, 0, len), remote = part(mr, 16384, len);
    struct ibv_recv_wr receive = {.sg_list = &remote, .num_sge = 1}, *unposted;
    struct ibv_send_wr wr = {.sg_list = &local, .num_sge = 1, .opcode = opcode, .wr.rdma = {remote.addr, mr->rkey}}, *bad;
    MUST(!ibv_get_srq_num(srq, &wr.qp_type.xrc.remote_srqn));
    MUST(opcode != IBV_WR_SEND || !ibv_post_srq_recv(srq, &receive, &unposted));
    MUST(!ibv_post_send(qp, &wr, &bad));
    return completion(qp).status;
}

void extended_connections(void) {
    int file = memfd_create("domain", 0);
    MADE(open_domain(context, file, 0));
    struct ibv_xrcd *domain = open_domain(context, file, O_CREAT), *again = open_domain(context, file, 0), *other = open_domain(context, -1, O_CREAT);
    MUST(domain && again && other);
    MADE(open_domain(context, file, O_CREAT | O_EXCL));
    struct ibv_cq *sends = ibv_create_cq(context, 8, NULL, NULL, 0), *receives = ibv_create_cq(context, 8, NULL, NULL, 0);
    struct ibv_srq *srqs[] = {create_xrc_srq(domain, receives), create_xrc_srq(again, receives), create_xrc_srq(other, receives)};
    struct ibv_qp *sender = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
        .qp_type = IBV_QPT_XRC_SEND, .send_cq = sends, .cap = {8, 0, 1}, .sq_sig_all = 1, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd});
    struct ibv_qp *target = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain});
    MUST(srqs[0] && srqs[1] && srqs[2] && sender && target);
    connect_qp(sender, target->qp_num), connect_qp(target, sender->qp_num);
    struct ibv_qp_open_attr name = {
        IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, target->qp_num, other, NULL, IBV_QPT_XRC_RECV};
    MADE(ibv_open_qp(context, &name));
    /* libmlx5 crashes in destroying a QP that it has only opened, so that goes with its context. */
    struct ibv_context *second = ibv_open_device(context->device);
    MUST(second && (name.xrcd = open_domain(second, file, 0)) && ibv_open_qp(second, &name));
    CODE(ibv_destroy_qp(target));
    CODE(ibv_close_xrcd(again));
    for (int at = 0; at < 2; at++) {
        memset(bytes, 9 + at, 9000);
        MUST(!send_to_srq(sender, srqs[at], IBV_WR_SEND, 9000));
        MUST(completion(&(struct ibv_qp){.send_cq = receives}).byte_len == 9000 && bytes[16384 + 8999] == 9 + at);
    }
    memset(bytes, 0, 9000);
    MUST(!send_to_srq(sender, srqs[0], IBV_WR_RDMA_READ, 9000));
    MUST(!send_to_srq(sender, srqs[1], IBV_WR_RDMA_WRITE, 9000));
    MUST(bytes[8999] == 10);
    struct ibv_srq_attr limit = {.srq_limit = 3};
    CODE(ibv_modify_srq(srqs[0], &limit, IBV_SRQ_LIMIT));
    CODE(ibv_query_srq(srqs[0], &limit));
    VALUE(limit.srq_limit);
    MUST(send_to_srq(sender, srqs[2], IBV_WR_SEND, 1) == IBV_WC_REM_INV_REQ_ERR);
    MUST(!ibv_close_device(second) && !ibv_destroy_qp(sender));
    for (int at = 0; at < 3; at++)
        CODE(ibv_destroy_srq(srqs[at]));
    CODE(ibv_close_xrcd(domain) | ibv_close_xrcd(again) | ibv_close_xrcd(other));
}

int query_migration(struct ibv_qp *qp, struct ibv_qp_attr *is) {
    MUST(!ibv_query_qp(qp, is, IBV_QP_PATH_MIG_STATE | IBV_QP_ALT_PATH | IBV_QP_AV, &(struct ibv_qp_init_attr){0}));
    return is->path_mig_state;
}

/* It prints one line, since only InfiniBand has any. */
void alternate_paths(void) {
    struct pair pair = create_pair(NULL, NULL);
    struct ibv_qp_attr is, to = {.qp_state = IBV_QPS_SQD, .alt_ah_attr = own, .alt_port_num = 1, .alt_timeout = 20,
                                 .path_mig_state = IBV_MIG_REARM};
    CODE(ibv_modify_qp(pair.sender, &to, IBV_QP_STATE));
    to.alt_ah_attr.sl = 3;
    const int rearm = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
    int error = ibv_modify_qp(pair.sender, &to, rearm) | ibv_modify_qp(pair.receiver, &to, rearm);
    printf("alternate path: %s", strerror(error));
    if (!error) {
        printf(", state %d", query_migration(pair.sender, &is));
        printf(", level %d, timeout %d", is.alt_ah_attr.sl, is.alt_timeout);
        MUST(!transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 8), part(mr, 8, 8)));
        printf(", then %d %d", query_migration(pair.sender, &is), query_migration(pair.receiver, &is));
        to.path_mig_state = IBV_MIG_MIGRATED;
        MUST(!ibv_modify_qp(pair.sender, &to, IBV_QP_PATH_MIG_STATE));
        MUST(!transfer(pair.sender, IBV_WR_RDMA_WRITE, part(mr, 0, 8), part(mr, 8, 8)));
        for (int seen = 0; seen < 2;) {
            struct ibv_async_event event;
            MUST(is_readable(context->async_fd, PATIENCE_MS) && !ibv_get_async_event(context, &event));
            seen += event.event_type == IBV_EVENT_PATH_MIG;
            ibv_ack_async_event(&event);
        }
        printf(", then %d", query_migration(pair.receiver, &is));
        printf(" on level %d", is.ah_attr.sl);
    }
    putchar('\n');
    destroy_pair(pair);
}

void probe_extensions(void) {
    windows(IBV_MW_TYPE_1), windows(IBV_MW_TYPE_2);
    reregistration(), resizing(), timestamps(), extended_connections(), alternate_paths();
}
