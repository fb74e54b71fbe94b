/* One zero-copy rank, and two readers that lease its newest version again and again. With
 * READERS_FREEZE, each may stop for good while it holds a lease. The claim needs weak fairness,
 * since the readers could otherwise take every step. */

#define RANKS 1
#define READERS 2
#define VERSIONS 2
#define ELEMENTS 1
#define SLOTS 1
#define ZERO_COPY_RANKS 1

#include "publisher.pml"

proctype reader(byte line) {
  do
  /* It waits for its `release` to arrive, which bounds the messages in flight. */
  :: d_step { len(requests[line]) == 0; requests[line] ! WANT, NEWEST_FROM, 1 }
     replies[line] ?? [GRANT, _, _, _, _, _, _];
     if
#ifdef READERS_FREEZE
     :: break
#endif
     :: d_step { end_ticket(line); requests[line] ! RELEASE, 0, NONE }
     fi
  od
}

init {
  atomic {
    pub[0].born = clock;
    run trainer(0);
    run lease_server(0);
    run lease_server(1);
    run reader(0);
    run reader(1)
  }
}

#ifdef LIVENESS
ltl retract_ends { [] (pub[0].phase == RETRACTING -> <> (pub[0].phase != RETRACTING)) }
#endif
