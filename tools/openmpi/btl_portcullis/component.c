/*
 * An Open MPI byte transfer layer (btl), "portcullis", that carries windows and no messages.
 *
 * Open MPI's usual one-sided component, osc/rdma, builds all of MPI's windows from four operations on a peer's
 * memory: put, get, fetch-and-add and compare-and-swap. Each is one Portals operation here, so a target takes no part.
 * Open MPI's own btl/portals4 has only the get.
 *
 * osc/rdma checks every access against its window, and names memory by address. So nothing is registered: a process
 * that makes a window appends one list entry, which spans its address space. That is on the non-matching interface,
 * apart from the mtl's match lists.
 */
#include "opal_config.h"

#include <portals4.h>
#include <stdatomic.h>

#include "ompi/mca/rte/rte.h"
#include "opal/mca/btl/base/base.h"
#include "opal/mca/btl/btl.h"
#include "opal/mca/pmix/pmix.h"
#include "opal/util/proc.h"

/* With MOST_TRANSFERS in flight, osc/rdma is told to poll before it starts another. */
enum { PORTAL = 0, MOST_TRANSFERS = 1024 };

typedef struct mca_btl_base_endpoint_t {
    ptl_process_t id;
} endpoint_t;

typedef mca_btl_base_registration_handle_t registration_t;

/* An operation in flight, and whom to tell of its end. */
typedef struct {
    endpoint_t *peer;
    void *local;
    mca_btl_base_rdma_completion_fn_t callback;
    void *context, *data;
    uint64_t operand;
} operation_t;

extern mca_btl_base_component_t mca_btl_portcullis_component;
static mca_btl_base_module_t module;
static ptl_handle_ni_t interface;
static ptl_handle_eq_t events;
static ptl_handle_md_t memory;
static atomic_int in_flight;

/* osc/rdma ignores the status of an operation, or retries it for ever, so a failure must end the job here. */
static void check(bool succeeded, const char *what)
{
    if (!succeeded) ompi_rte_abort(1, "btl/portcullis: %s", what);
}

static operation_t *begin(operation_t description)
{
    operation_t *operation = malloc(sizeof *operation);
    check(operation, "out of memory");
    *operation = description;
    in_flight++;
    return operation;
}

static int started(int code)
{
    check(code == PTL_OK, "cannot start an access to a window; PORTCULLIS_LOG=warn tells why");
    return OPAL_SUCCESS;
}

static int progress(void)
{
    int count = 0;
    for (ptl_event_t event; in_flight && PtlEQGet(events, &event) == PTL_OK; count++) {
        check(event.ni_fail_type == PTL_NI_OK, "an access to a window is lost: its target is unreachable");
        operation_t *done = event.user_ptr;
        in_flight--;
        done->callback(&module, done->peer, done->local, NULL, done->context, done->data, OPAL_SUCCESS);
        free(done);
    }
    return count;
}

static int put(mca_btl_base_module_t *btl, endpoint_t *peer, void *local, uint64_t remote, registration_t *local_key,
               registration_t *remote_key, size_t size, int flags, int order,
               mca_btl_base_rdma_completion_fn_t callback, void *context, void *data)
{
    if (in_flight >= MOST_TRANSFERS) return OPAL_ERR_OUT_OF_RESOURCE;
    operation_t *operation = begin((operation_t){peer, local, callback, context, data});
    return started(PtlPut(memory, (ptl_size_t)local, size, PTL_ACK_REQ, peer->id, PORTAL, 0, remote, operation, 0));
}

static int get(mca_btl_base_module_t *btl, endpoint_t *peer, void *local, uint64_t remote, registration_t *local_key,
               registration_t *remote_key, size_t size, int flags, int order,
               mca_btl_base_rdma_completion_fn_t callback, void *context, void *data)
{
    if (in_flight >= MOST_TRANSFERS) return OPAL_ERR_OUT_OF_RESOURCE;
    operation_t *operation = begin((operation_t){peer, local, callback, context, data});
    return started(PtlGet(memory, (ptl_size_t)local, size, peer->id, PORTAL, 0, remote, operation));
}

/* This and the next serve only osc/rdma's locks and counters, which have 64 bits. */
static int fetch_and_add(mca_btl_base_module_t *btl, endpoint_t *peer, void *local, uint64_t remote,
                         registration_t *local_key, registration_t *remote_key, mca_btl_base_atomic_op_t kind,
                         uint64_t operand, int flags, int order, mca_btl_base_rdma_completion_fn_t callback,
                         void *context, void *data)
{
    if (kind != MCA_BTL_ATOMIC_ADD || flags) return OPAL_ERR_NOT_SUPPORTED;
    operation_t *operation = begin((operation_t){peer, local, callback, context, data, operand});
    return started(PtlFetchAtomic(memory, (ptl_size_t)local, memory, (ptl_size_t)&operation->operand, sizeof operand,
                                  peer->id, PORTAL, 0, remote, operation, 0, PTL_SUM, PTL_UINT64_T));
}

static int compare_and_swap(mca_btl_base_module_t *btl, endpoint_t *peer, void *local, uint64_t remote,
                            registration_t *local_key, registration_t *remote_key, uint64_t expected, uint64_t value,
                            int flags, int order, mca_btl_base_rdma_completion_fn_t callback, void *context,
                            void *data)
{
    if (flags) return OPAL_ERR_NOT_SUPPORTED;
    operation_t *operation = begin((operation_t){peer, local, callback, context, data, value});
    return started(PtlSwap(memory, (ptl_size_t)local, memory, (ptl_size_t)&operation->operand, sizeof value, peer->id,
                           PORTAL, 0, remote, operation, 0, &expected, PTL_CSWAP, PTL_UINT64_T));
}

static void expose_memory(void)
{
    ptl_pt_index_t portal;
    ptl_handle_le_t handle;
    ptl_le_t entry = {.length = PTL_SIZE_MAX, .ct_handle = PTL_CT_NONE, .options = PTL_LE_OP_PUT | PTL_LE_OP_GET};
    check(PtlGetUid(interface, &entry.uid) == PTL_OK &&
              PtlPTAlloc(interface, 0, PTL_EQ_NONE, PORTAL, &portal) == PTL_OK &&
              PtlLEAppend(interface, PORTAL, &entry, PTL_PRIORITY_LIST, NULL, &handle) == PTL_OK,
          "cannot expose a window; PORTCULLIS_LOG=warn tells why");
}

/* Every member of a window adds itself while the window is made, and so before any peer can reach it. */
static int add_peers(mca_btl_base_module_t *btl, size_t count, opal_proc_t **processes, endpoint_t **peers,
                     opal_bitmap_t *reachable)
{
    for (size_t i = 0; i < count; i++) {
        int code;
        size_t size;
        OPAL_MODEX_RECV(code, &mca_btl_portcullis_component.btl_version, &processes[i]->proc_name, (void **)&peers[i],
                        &size);
        if (code != OPAL_SUCCESS) return code;
        if (processes[i] == opal_proc_local_get()) expose_memory();
        if (reachable) opal_bitmap_set_bit(reachable, i);
    }
    return OPAL_SUCCESS;
}

static int remove_peers(mca_btl_base_module_t *btl, size_t count, opal_proc_t **processes, endpoint_t **peers)
{
    for (size_t i = 0; i < count; i++) free(peers[i]);
    return OPAL_SUCCESS;
}

static int close_interface(mca_btl_base_module_t *btl)
{
    PtlNIFini(interface);
    PtlFini();
    return OPAL_SUCCESS;
}

static bool open_interface(void)
{
    int code;
    endpoint_t self;
    ptl_md_t everything = {.length = PTL_SIZE_MAX, .options = PTL_MD_EVENT_SEND_DISABLE, .ct_handle = PTL_CT_NONE};
    if (PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_NO_MATCHING | PTL_NI_PHYSICAL, PTL_PID_ANY, NULL, NULL, &interface) != PTL_OK ||
        PtlGetPhysId(interface, &self.id) != PTL_OK || PtlEQAlloc(interface, INT_MAX, &events) != PTL_OK) {
        return false;
    }
    everything.eq_handle = events;
    if (PtlMDBind(interface, &everything, &memory) != PTL_OK) return false;
    OPAL_MODEX_SEND(code, OPAL_PMIX_GLOBAL, &mca_btl_portcullis_component.btl_version, &self, sizeof self);
    return code == OPAL_SUCCESS;
}

static mca_btl_base_module_t **start(int *count, bool progress_threads, bool mpi_threads)
{
    if (PtlInit() != PTL_OK) return NULL;
    mca_btl_base_module_t **modules = open_interface() ? malloc(sizeof *modules) : NULL;
    if (!modules) {
        PtlFini();
        return NULL;
    }
    modules[0] = &module;
    *count = 1;
    return modules;
}

static mca_btl_base_module_t module = {
    .btl_component = &mca_btl_portcullis_component,
    .btl_flags = MCA_BTL_FLAGS_RDMA | MCA_BTL_FLAGS_ATOMIC_FOPS,
    .btl_atomic_flags = MCA_BTL_ATOMIC_SUPPORTS_ADD | MCA_BTL_ATOMIC_SUPPORTS_CSWAP,
    .btl_put_limit = SIZE_MAX,
    .btl_get_limit = SIZE_MAX,
    .btl_add_procs = add_peers,
    .btl_del_procs = remove_peers,
    .btl_finalize = close_interface,
    .btl_put = put,
    .btl_get = get,
    .btl_atomic_fop = fetch_and_add,
    .btl_atomic_cswap = compare_and_swap,
    .btl_dump = mca_btl_base_dump,
};

mca_btl_base_component_t mca_btl_portcullis_component = {
    .btl_version = {MCA_BTL_DEFAULT_VERSION("portcullis")},
    .btl_init = start,
    .btl_progress = progress,
};
