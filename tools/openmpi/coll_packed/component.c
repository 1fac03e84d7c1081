/*
 * An Open MPI collective component, "packed", that hands the broadcast below it contiguous bytes.
 *
 * The Portals component's broadcast crashes on a datatype with gaps: ranks other than the root
 * allocate their staging buffer with a size that they have not set. It also ignores a lower bound, and
 * divides by zero on a datatype with no bytes.
 */
#include "ompi_config.h"

#include <limits.h>

#include "mpi.h"
#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/coll/coll.h"

/* The Portals component bids 100. */
enum { PRIORITY = 101 };

typedef struct {
    mca_coll_base_module_t super;
    mca_coll_base_module_bcast_fn_t broadcast;
    mca_coll_base_module_t *below;
} packed_t;

static void construct(packed_t *module) { module->below = NULL; }

static void destruct(packed_t *module)
{
    if (module->below) OBJ_RELEASE(module->below);
}

static OBJ_CLASS_INSTANCE(packed_t, mca_coll_base_module_t, construct, destruct);

static int broadcast(void *buffer, int count, MPI_Datatype type, int root, MPI_Comm ranks,
                     mca_coll_base_module_t *base)
{
    packed_t *module = (packed_t *)base;
    size_t size;
    ompi_datatype_type_size(type, &size);
    size *= count;
    if (size == 0) return OMPI_SUCCESS;
    if (ompi_datatype_is_contiguous_memory_layout(type, count) && type->super.true_lb == 0) {
        return module->broadcast(buffer, count, type, root, ranks, module->below);
    }
    char *bytes = size <= INT_MAX ? malloc(size) : NULL;
    if (!bytes) return OMPI_ERR_OUT_OF_RESOURCE;

    bool is_root = ompi_comm_rank(ranks) == root;
    int code = is_root ? ompi_datatype_sndrcv(buffer, count, type, bytes, size, MPI_PACKED) : OMPI_SUCCESS;
    if (code == OMPI_SUCCESS) code = module->broadcast(bytes, size, MPI_PACKED, root, ranks, module->below);
    if (code == OMPI_SUCCESS && !is_root) code = ompi_datatype_sndrcv(bytes, size, MPI_PACKED, buffer, count, type);
    free(bytes);
    return code;
}

static int enable(mca_coll_base_module_t *base, MPI_Comm ranks)
{
    packed_t *module = (packed_t *)base;
    module->broadcast = ranks->c_coll->coll_bcast;
    module->below = ranks->c_coll->coll_bcast_module;
    if (!module->below) return OMPI_ERR_NOT_FOUND;
    OBJ_RETAIN(module->below);
    return OMPI_SUCCESS;
}

static int start(bool progress_threads, bool mpi_threads) { return OMPI_SUCCESS; }

static mca_coll_base_module_t *bid(MPI_Comm ranks, int *priority)
{
    packed_t *module = OMPI_COMM_IS_INTER(ranks) || ompi_comm_size(ranks) < 2 ? NULL : OBJ_NEW(packed_t);
    if (!module) return NULL;
    module->super.coll_module_enable = enable;
    module->super.coll_bcast = broadcast;
    *priority = PRIORITY;
    return &module->super;
}

const mca_coll_base_component_2_0_0_t mca_coll_packed_component = {
    .collm_version = {
        MCA_COLL_BASE_VERSION_2_0_0,
        .mca_component_name = "packed",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
    },
    .collm_init_query = start,
    .collm_comm_query = bid,
};
