/* Has Linux make the objects of life.rs, with the same settings. Usage: life DEVICE */

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(condition) \
    do { if (!(condition)) { perror(#condition); exit(1); } } while (0)

static const int RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                          IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
static const union ibv_gid PEER = { .raw = { 0xfe, 0x80, [15] = 7 } };
static const union ibv_gid ROCE_PEER = { .raw = { [10] = 0xff, 0xff, 192, 0, 2, 7 } };
static const union ibv_gid GROUP = { .raw = { 0xff, 0x12, [15] = 1 } };

/* Each transition takes the fields that its mask names. */
static struct ibv_qp_attr settings = {
    .port_num = 1, .pkey_index = 1, .qkey = 0x1234, .qp_access_flags = RIGHTS,
    .path_mtu = IBV_MTU_2048, .dest_qp_num = 0x4321, .rq_psn = 0x56789a, .sq_psn = 77,
    .max_dest_rd_atomic = 4, .max_rd_atomic = 2, .min_rnr_timer = 12,
    .timeout = 14, .retry_cnt = 6, .rnr_retry = 7,
    .ah_attr = {
        .dlid = 9, .sl = 2, .port_num = 1, .static_rate = IBV_RATE_40_GBPS, .is_global = 1,
        .grh = { .hop_limit = 64, .traffic_class = 8, .flow_label = 5 },
    },
};

static void move(struct ibv_qp *qp, enum ibv_qp_state state, int mask)
{
    settings.qp_state = state;
    MUST(!ibv_modify_qp(qp, &settings, IBV_QP_STATE | mask));
}

static void queue_pair(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_srq *srq, enum ibv_qp_type type)
{
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = type,
        /* Sixteen blocks of sends. In one page, the page size does not depend on the guest's luck. */
        .cap = { .max_send_wr = type == IBV_QPT_UD ? 8 : 4, .max_recv_wr = 16,
                 .max_send_sge = 1, .max_recv_sge = 1 },
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    int admit = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    int peer = type == IBV_QPT_UD ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    int reliable = type == IBV_QPT_RC ? ~0 : 0;
    struct ibv_qp_attr found;

    MUST(qp);
    move(qp, IBV_QPS_INIT, admit | IBV_QP_PKEY_INDEX | IBV_QP_PORT);
    move(qp, IBV_QPS_INIT, admit | IBV_QP_PKEY_INDEX);
    move(qp, IBV_QPS_RTR, peer | (reliable & (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
    move(qp, IBV_QPS_RTS, IBV_QP_SQ_PSN |
         (reliable & (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)));
    move(qp, IBV_QPS_RTS, admit | (reliable & IBV_QP_MIN_RNR_TIMER));
    MUST(!ibv_query_qp(qp, &found, IBV_QP_STATE, &init));
    if (type == IBV_QPT_UD)
        MUST(!ibv_attach_mcast(qp, &GROUP, 0xc001));
    move(qp, IBV_QPS_ERR, 0);
    if (type == IBV_QPT_UD)
        MUST(!ibv_detach_mcast(qp, &GROUP, 0xc001));
    move(qp, IBV_QPS_RESET, 0);
    MUST(!ibv_destroy_qp(qp));
}

/* mlx5_ib builds this of the same objects as our queue for ARP and ICMP. */
static void raw_queue(struct ibv_pd *pd)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 63, NULL, NULL, 0);
    struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RAW_PACKET, .cap = { 32, 64, 1, 1 } });
    struct { struct ibv_flow_attr head; struct ibv_flow_spec_eth frame; } arp = {
        { .size = sizeof arp, .num_of_specs = 1, .port = 1 },
        { IBV_FLOW_SPEC_ETH, sizeof arp.frame, .val.ether_type = htobe16(0x806), .mask.ether_type = 0xffff },
    };

    MUST(cq && qp);
    move(qp, IBV_QPS_INIT, IBV_QP_PORT);
    move(qp, IBV_QPS_RTR, 0);
    move(qp, IBV_QPS_RTS, 0);
    struct ibv_flow *flow = ibv_create_flow(qp, &arp.head);
    MUST(flow && !ibv_destroy_flow(flow) && !ibv_destroy_qp(qp) && !ibv_destroy_cq(cq));
}

int main(int argc, char **argv)
{
    struct ibv_device **device = ibv_get_device_list(NULL);
    struct ibv_srq_init_attr shared = { .attr = { .max_wr = 8, .max_sge = 1 } };
    struct ibv_srq_attr limit = { .srq_limit = 2 };
    struct ibv_recv_wr receive = { 0 }, *bad;

    MUST(argc == 2 && device);
    while (*device && strcmp(ibv_get_device_name(*device), argv[1]))
        device++;
    MUST(*device);
    settings.ah_attr.grh.dgid = PEER;

    struct ibv_context *context = ibv_open_device(*device);
    struct ibv_port_attr port;
    MUST(context && !ibv_query_port(context, 1, &port));
    if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
        settings.pkey_index = 0;
        settings.path_mtu = IBV_MTU_1024;
        settings.ah_attr.grh.dgid = ROCE_PEER;
        settings.ah_attr.grh.sgid_index = 1;
    }
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 63, NULL, NULL, 0);
    MUST(pd && cq);
    struct ibv_mr *mr = ibv_reg_mr(pd, aligned_alloc(4096, 4096), 4096, RIGHTS);
    struct ibv_srq *srq = ibv_create_srq(pd, &shared);
    struct ibv_mr *relaxed = ibv_reg_mr(pd, aligned_alloc(4096, 4096), 4096, RIGHTS | IBV_ACCESS_RELAXED_ORDERING);
    struct ibv_modify_cq_attr moderation = { IBV_CQ_ATTR_MODERATE, { .cq_count = 16, .cq_period = 100 } };
    MUST(mr && srq && relaxed && !ibv_dereg_mr(relaxed) && !ibv_modify_cq(cq, &moderation));
    for (int posted = 0; posted < 4; posted++)
        MUST(!ibv_post_srq_recv(srq, &receive, &bad));
    MUST(!ibv_modify_srq(srq, &limit, IBV_SRQ_LIMIT) && !ibv_query_srq(srq, &limit));

    if (port.link_layer == IBV_LINK_LAYER_ETHERNET)
        raw_queue(pd);
    queue_pair(pd, cq, NULL, IBV_QPT_RC);
    queue_pair(pd, cq, srq, IBV_QPT_RC);
    queue_pair(pd, cq, NULL, IBV_QPT_UC);
    queue_pair(pd, cq, NULL, IBV_QPT_UD);
    MUST(!ibv_destroy_srq(srq) && !ibv_dereg_mr(mr) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd));
    return ibv_close_device(context);
}
