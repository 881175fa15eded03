/* Where a collective call goes, and why. */

#pragma once

enum route {
    FABRIC,
    /* These hold for a whole communicator. */
    INTERCOMMUNICATOR, OUTSIDER, UNSEEN_RANK, NO_ENDPOINT, NO_WORLD,
    /* These hold for one call. */
    USER_OP, TYPE, TOO_LONG, NO_ROOM, DEVICE, UNEQUAL_BLOCKS, DISAGREEMENT, INVALID, NOT_TAKEN, OWN_REQUEST,
    ROUTES
};

static const char *const REASONS[ROUTES] = {
    [FABRIC] = "",
    [INTERCOMMUNICATOR] = "an inter-communicator",
    [OUTSIDER] = "a communicator that comes of spawning or connecting",
    [UNSEEN_RANK] = "a rank started MPI without the shim, or could not attach",
    [NO_ENDPOINT] = "a rank could not attach to an endpoint",
    [NO_WORLD] = "a call before MPI_Init, or at the end of MPI_Finalize",
    [USER_OP] = "a user-defined operator",
    [TYPE] = "the fabric lacks this operator for this type",
    [TOO_LONG] = "2 GiB or more at one rank",
    [NO_ROOM] = "no room in the memory shared with the endpoint",
    [DEVICE] = "a buffer that the processor cannot read, as on a GPU",
    [UNEQUAL_BLOCKS] = "the blocks sent and received differ in size",
    [DISAGREEMENT] = "another rank declined it, or gave other arguments",
    [INVALID] = "an invalid argument",
    [NOT_TAKEN] = "not a collective that the fabric takes",
    [OWN_REQUEST] = "Open MPI 5 needs a request of its own for it",
};
