/* Two trainer ranks publish, each at its own pace, while one subscriber pulls from both. With
 * RESTARTS, rank 1 starts late and may restart once, and rank 0 may then restart too. A launcher
 * counts their restarts, unless WITHOUT_LAUNCHER is defined. With NAMES_A_VERSION the pull is a
 * `pull(v)`. LIVENESS adds the claim at the end of this file. */

#define RANKS 2
#define READERS 1

/* It takes three versions to reuse one of two slots, and two elements to tear a shard. */
#ifndef VERSIONS
#define VERSIONS 3
#endif
#ifndef ELEMENTS
#define ELEMENTS 2
#endif
#ifndef SLOTS
#define SLOTS 2
#endif
#ifndef ZERO_COPY_RANKS
#define ZERO_COPY_RANKS 1
#endif

/* WITNESS may be one of these kinds of successful pull. */
#define WHILE_TRAINERS_RUN_ON (target < pub[0].latest && target < pub[1].latest)
#define AFTER_A_LATE_START (ticket[0].published < source_born[1])
#define AFTER_A_RESTART (run_of(weights[0]) == 1 && source_born[0] == 1)

#include "publisher.pml"
#include "subscriber.pml"

#ifdef RESTARTS
/* The restart rule has a pull wait for a version that both ranks publish after the last start. So
 * a pull is bound to end only if such a version is still to come, and for that claim the ranks
 * start together and restart before the last version. */
#ifdef LIVENESS
#define is_before_last(rank) (pub[rank].latest < VERSIONS)
#else
#define is_before_last(rank) true
#endif
#define may_start (is_before_last(0) && is_before_last(1))

/* The protocol takes whatever a surviving rank publishes after a restart for the new run's. So the
 * model assumes that the survivor has no unpublished weights of the old run by then. */
#ifdef RESTART_BEFORE_A_LATE_PUBLISH
#define has_nothing_pending true
#else
#define has_nothing_pending (pub[0].written == 0)
#endif

/* A new publisher takes the place of one that has died. It publishes numbers again, from `first`,
 * with other weights. Replies of the old one may still arrive. */
inline restart(rank, first) {
#ifdef WITHOUT_LAUNCHER
  if
  :: current_run == 0 -> looks_like_a_late_start = pub[0].first_served == 0
  :: else
  fi;
#else
  pub[rank].restarts++;
#endif
  do
  :: len(requests[rank]) > 0 -> requests[rank] ? _, _, _
  :: else -> break
  od;
  is_broken[rank] = source_born[rank] != 0;
  leased[rank] = NONE;
  stop_waiting(rank);
  for (e : 0 .. SLOTS - 1) {
    close_offer(rank, e)
  }
  for (e : 0 .. SLOTS * ELEMENTS - 1) {
    pub[rank].memory[e] = 0
  }
  pub[rank].latest = NONE;
  pub[rank].first_version = NONE;
  pub[rank].first_served = 0;
  pub[rank].phase = IDLE;
  pub[rank].next = first;
  pub[rank].filling = 0;
  pub[rank].written = 0;
  clock++;
  pub[rank].born = clock;
  current_run = 1
}

#define may_restart (may_start && has_nothing_pending)

proctype launcher() {
#ifndef LIVENESS
  d_step { clock++; pub[1].born = clock }
#endif
  if
  :: d_step { may_restart; restart(1, 1) }
  :: d_step { may_restart; restart(1, 2) }
  :: goto done
  fi;
  if
  :: d_step { may_start; restart(0, 1) }
  :: skip
  fi;
done:
  skip
}
#endif

init {
  atomic {
#ifdef NAMES_A_VERSION
    select (named : 1 .. VERSIONS);
#endif
    pub[0].born = clock;
#if !defined(RESTARTS) || defined(LIVENESS)
    pub[1].born = clock;
#endif
#ifdef RESTARTS
    run launcher();
#endif
    run trainer(0);
    run trainer(1);
    run lease_server(0);
    run lease_server(1);
    run source(0);
    run source(1);
    run subscriber()
  }
}

/* The trainers stop at a common version. The claim is checked without fairness, so it also rules
 * out an endless exchange of messages. Only a pull that names its version may end by failing. */
#ifdef LIVENESS
ltl pull_ends { <> (stage == SUCCEEDED || (stage == FAILED && named != NONE)) }
#endif
