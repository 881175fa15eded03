/* Where a collective call goes, and why. */

#pragma once

enum route {
    FABRIC,
    /* These hold for a whole communicator. */
    INTERCOMMUNICATOR, OUTSIDER, UNSEEN_RANK, NO_ENDPOINT, NO_GROUP,
    /* These hold for one call. */
    USER_OP, TYPE, TOO_LONG, UNEQUAL_BLOCKS, INVALID, NOT_TAKEN, FREED,
    ROUTES
};

static const char *const REASONS[ROUTES] = {
    [FABRIC] = "",
    [INTERCOMMUNICATOR] = "an inter-communicator",
    [OUTSIDER] = "a communicator that comes of spawning or connecting",
    [UNSEEN_RANK] = "a rank started MPI without the shim",
    [NO_ENDPOINT] = "a rank could not attach to an endpoint",
    [NO_GROUP] = "the fabric could not make the group",
    [USER_OP] = "a user-defined operator",
    [TYPE] = "the fabric lacks this operator for this type",
    [TOO_LONG] = "2 GiB or more at one rank",
    [UNEQUAL_BLOCKS] = "the blocks sent and received differ in size",
    [INVALID] = "an invalid argument",
    [NOT_TAKEN] = "not a collective that the fabric takes",
    [FREED] = "the communicator is being freed, or MPI finalized",
};
