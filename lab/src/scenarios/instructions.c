/*
 * The workload of `cargo bench --bench instructions`, on libibverbs: an RC QP that is connected to
 * itself, with 8-byte buffers. With -DWR_API, sends are posted by ibv_wr_*, else by ibv_post_send.
 */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { DEPTH = 128, ROUNDS = 4, SIZE = 8, PORT = 1, SEND = 1, RECEIVE = 2 };

#define MEASURED __attribute__((noipa)) bool
#define NEED(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

static struct ibv_qp *qp;
static struct ibv_qp_ex *extended;

MEASURED measured_post_send(uintptr_t address, uint32_t key)
{
#ifdef WR_API
	ibv_wr_start(extended);
	extended->wr_id = SEND;
	extended->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(extended);
	ibv_wr_set_sge(extended, key, address, SIZE);
	return !ibv_wr_complete(extended);
#else
	struct ibv_sge piece = { address, SIZE, key };
	struct ibv_send_wr *refused, request = {
		.wr_id = SEND, .sg_list = &piece, .num_sge = 1,
		.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
	};
	return !ibv_post_send(qp, &request, &refused);
#endif
}

MEASURED measured_post_receive(uintptr_t address, uint32_t key)
{
	struct ibv_sge piece = { address, SIZE, key };
	struct ibv_recv_wr *refused, request = { .wr_id = RECEIVE, .sg_list = &piece, .num_sge = 1 };
	return !ibv_post_recv(qp, &request, &refused);
}

MEASURED measured_poll_send(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	return ibv_poll_cq(cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS && wc.wr_id == SEND;
}

MEASURED measured_poll_receive(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	return ibv_poll_cq(cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS && wc.wr_id == RECEIVE &&
	       wc.byte_len == SIZE;
}

MEASURED measured_poll_empty(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	return ibv_poll_cq(cq, 1, &wc) == 0;
}

static void connect_to_itself(const struct ibv_port_attr *port)
{
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_INIT, .port_num = PORT, .path_mtu = port->active_mtu,
		.dest_qp_num = qp->qp_num, .ah_attr = { .dlid = port->lid, .port_num = PORT },
		.min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};
	NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				     IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

int main(void)
{
	static char memory[2][DEPTH][64];
	struct ibv_device **devices = ibv_get_device_list(NULL);
	NEED(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	struct ibv_port_attr port;
	NEED(context && !ibv_query_port(context, PORT, &port));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *sent = ibv_create_cq(context, DEPTH, NULL, NULL, 0);
	struct ibv_cq *received = ibv_create_cq(context, DEPTH, NULL, NULL, 0);
	NEED(pd && sent && received);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_qp_init_attr_ex description = {
		.send_cq = sent, .recv_cq = received, .qp_type = IBV_QPT_RC, .pd = pd,
		.cap = { .max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	NEED(mr && (qp = ibv_create_qp_ex(context, &description)) && (extended = ibv_qp_to_qp_ex(qp)));
	connect_to_itself(&port);

	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < DEPTH; i++) {
			NEED(measured_post_receive((uintptr_t)memory[0][i], mr->lkey));
			NEED(measured_post_send((uintptr_t)memory[1][i], mr->lkey));
		}
		/* Nothing is polled before it is there. */
		sleep(2);
		for (int i = 0; i < DEPTH; i++)
			NEED(measured_poll_send(sent) && measured_poll_receive(received));
		for (int i = 0; i < DEPTH; i++)
			NEED(measured_poll_empty(sent));
	}
	return 0;
}
