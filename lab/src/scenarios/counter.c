// Either side of examples/counter.rs on librdmacm: counter server|client IP PORT

#include <endian.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TICKETS 200
#define STEP 0x0001020304050607ull
#define MUST(holds) ((holds) ? (void)0 : (perror(#holds), exit(1)))

// A RemoteBuffer's encoding.
struct __attribute__((packed)) remote {
	uint64_t address;
	uint32_t key;
	uint64_t len;
};

static uint64_t word;
static struct rdma_conn_param terms = {
	.responder_resources = 4, .initiator_depth = 4, .retry_count = 7, .rnr_retry_count = 7,
};

static struct ibv_mr *share(struct rdma_cm_id *id)
{
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_mr *mr = ibv_reg_mr(id->pd, &word, sizeof word, access);
	MUST(mr);
	return mr;
}

static void serve(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *id;
	struct rdma_cm_event *event;

	MUST(!rdma_listen(listener, 1));
	puts("ready");
	fflush(stdout);
	MUST(!rdma_get_request(listener, &id));
	struct remote counter = { htobe64((uintptr_t)&word), htobe32(share(id)->rkey), htobe64(8) };
	terms.private_data = &counter;
	terms.private_data_len = sizeof counter;
	MUST(!rdma_accept(id, &terms));
	// If the RTU is lost, the client may be done before the REP is sent again.
	if (id->event->event != RDMA_CM_EVENT_DISCONNECTED)
		MUST(!rdma_get_cm_event(id->channel, &event) && event->event == RDMA_CM_EVENT_DISCONNECTED);
	rdma_disconnect(id);
}

static void draw(struct rdma_cm_id *id)
{
	struct ibv_sge result = { (uintptr_t)&word, sizeof word, share(id)->lkey };
	struct remote counter;

	MUST(!rdma_connect(id, &terms));
	memcpy(&counter, id->event->param.conn.private_data, sizeof counter);
	// After the tickets come a swap that misses, one that hits, and one that finds the zero.
	for (uint64_t turn = 0; turn < TICKETS + 3; turn++) {
		int adds = turn < TICKETS;
		struct ibv_send_wr *bad, request = {
			.sg_list = &result, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED,
			.opcode = adds ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP,
			.wr.atomic = {
				.remote_addr = be64toh(counter.address), .rkey = be32toh(counter.key),
				.compare_add = adds ? STEP : turn == TICKETS ? 1 : TICKETS * STEP,
			},
		};
		struct ibv_wc done;

		MUST(!ibv_post_send(id->qp, &request, &bad));
		MUST(rdma_get_send_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS);
		MUST(word == (adds ? turn : turn < TICKETS + 2 ? TICKETS : 0) * STEP);
	}
	printf("drew %d tickets\n", TICKETS);
	rdma_disconnect(id);
}

int main(int count, char **args)
{
	MUST(count == 4);
	int serves = !strcmp(args[1], "server");
	struct rdma_addrinfo *found, hints = {
		.ai_flags = serves ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP,
	};
	struct ibv_qp_init_attr shape = { .cap = { 1, 1, 1, 1 } };
	struct rdma_cm_id *id;

	MUST(!rdma_getaddrinfo(args[2], args[3], &hints, &found));
	MUST(!rdma_create_ep(&id, found, NULL, &shape));
	(serves ? serve : draw)(id);
}
