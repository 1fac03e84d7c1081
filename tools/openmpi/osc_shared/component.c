/*
 * An Open MPI one-sided component, "shared", that serves MPI_Win_allocate_shared and nothing else.
 *
 * The Portals component declines such windows. Open MPI's "sm" component serves them, but it also claims
 * every allocated window whose ranks share a host, at a fixed priority that Portals cannot outbid.
 * This is "sm" without that claim.
 */
#include "ompi_config.h"

#include "mpi.h"
#include "ompi/mca/osc/osc.h"

extern ompi_osc_base_component_t mca_osc_sm_component;

static int register_settings(void) { return mca_osc_sm_component.osc_version.mca_register_component_params(); }

static int start(bool progress_threads, bool mpi_threads)
{
    return mca_osc_sm_component.osc_init(progress_threads, mpi_threads);
}

static int finish(void) { return mca_osc_sm_component.osc_finalize(); }

static int bid(struct ompi_win_t *window, void **base, size_t size, int unit, struct ompi_communicator_t *ranks,
               struct opal_info_t *info, int flavor)
{
    if (flavor != MPI_WIN_FLAVOR_SHARED) return -1;
    return mca_osc_sm_component.osc_query(window, base, size, unit, ranks, info, flavor);
}

static int create(struct ompi_win_t *window, void **base, size_t size, int unit,
                  struct ompi_communicator_t *ranks, struct opal_info_t *info, int flavor, int *model)
{
    return mca_osc_sm_component.osc_select(window, base, size, unit, ranks, info, flavor, model);
}

ompi_osc_base_component_t mca_osc_shared_component = {
    .osc_version = {
        OMPI_OSC_BASE_VERSION_3_0_0,
        .mca_component_name = "shared",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
        .mca_register_component_params = register_settings,
    },
    .osc_init = start,
    .osc_query = bid,
    .osc_select = create,
    .osc_finalize = finish,
};
