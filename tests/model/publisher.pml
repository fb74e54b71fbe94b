/* The publishers' side of weight sync, which pull.pml and retract.pml include. The comments name
 * the functions in actors/sync that each part models. A define that begins with NO_ takes one rule
 * out. A d_step is one turn of an actor, in which nothing else happens.
 *
 * The including file defines RANKS, READERS, VERSIONS, ELEMENTS, SLOTS and ZERO_COPY_RANKS. */

/* Versions count from 1 here, so that 0 can stand for `no_version`. */
#define NONE 0
#define bit_of(version) (1 << (version))
#define has(set, version) (((set) & bit_of(version)) != 0)

/* An element says which run and which version wrote it. */
#define element(run, version) ((run) * 16 + (version))
#define run_of(value) ((value) / 16)
#define version_of(value) ((value) % 16)

/* The first ZERO_COPY_RANKS ranks lend their tensors, as slot 0. The others lend snapshots. */
#define is_zero_copy(rank) ((rank) < ZERO_COPY_RANKS)

/* A line connects one reader with one rank. */
#define line_of(rank, reader) ((rank) * READERS + (reader))
#define rank_of(line) ((line) / READERS)

mtype = { WANT, RELEASE, CONFIRM, PARKED, GRANT, ENDED, CONFIRMED };
mtype = { EXACTLY, NEWEST_FROM, OLDEST_FROM };
mtype = { IDLE, RETRACTING, WRITING };

/* Messages arrive in order, after any delay. A send to a full channel inside a d_step is an error
 * to spin, so a search that passes also shows that these capacities hide no behaviour. */
#ifdef NO_TICKETS
#define MOST_REPLIES 12
#else
#define MOST_REPLIES 3
#endif

/* The fields are the kind, and the choice and the version of a `want`. */
chan requests[RANKS * READERS] = [6] of { mtype, mtype, byte };
/* The fields are the kind, a version, and the rest of a `grant`: the slot, the offered versions,
 * the time of publishing, the first version, and the time of the first lease. */
chan replies[RANKS * READERS] = [MOST_REPLIES] of { mtype, byte, byte, byte, byte, byte, byte };

typedef publisher_state {
  byte memory[SLOTS * ELEMENTS];
  byte content[SLOTS];   /* This is the version that each slot offers. */
  byte published[SLOTS]; /* This is the time at which it was published. */
  byte offers;           /* This is a set of versions, with one bit for each. */
  byte latest;
  byte born;             /* It is 0 until the rank has started. */
  byte first_version;
  byte first_served;
  byte restarts;

  mtype phase = IDLE;
  byte next = 1;         /* The trainer publishes this version next. */
  byte filling;          /* It writes to this slot, */
  byte written;          /* and has written so many elements. */
}
publisher_state pub[RANKS];

/* A lease server keeps this for each line: the leased version, or a `want` that has to wait. */
byte leased[RANKS * READERS];
mtype waiting_choice[RANKS * READERS];
byte waiting_version[RANKS * READERS];

/* The restart rule compares times only with the times at which publishers were made. So this clock
 * counts those events, and is the same for every process. */
byte clock = 1;
/* The protocol never sees the run. It only goes into the elements. */
byte current_run;

/* These live within one d_step, so they need not be part of the state. */
hidden byte each_line, chosen, slot_found, is_held, old_version;
hidden byte asked_kind, asked_choice, asked_version;

/* lease_server::offered */
#define offered(rank) (pub[rank].phase == RETRACTING -> 0 : pub[rank].offers)

/* source::pass_on drops a reply whose ticket has ended. A reader has one ticket for each line, so
 * the model needs no ticket numbers: a reply is dropped if a later `want` or a `release` is on its
 * way, and `end_ticket` drops those that were sent before. */
#ifdef NO_TICKETS
#define is_stale(line) false
#else
#define is_stale(line) (requests[line] ?? [WANT, _, _] || requests[line] ?? [RELEASE, _, _])
#endif

inline drop_replies(line) {
  do
  :: len(replies[line]) > 0 -> replies[line] ? _, _, _, _, _, _, _
  :: else -> break
  od;
  skip
}

inline end_ticket(line) {
#ifndef NO_TICKETS
  drop_replies(line);
#endif
  skip
}

inline tell(line, kind, version) {
  if
  :: is_stale(line)
  :: else -> replies[line] ! kind, version, 0, 0, 0, 0, 0
  fi
}

/* lease_server::revoke */
inline revoke(line) {
#ifndef NO_REVOCATION_MESSAGE
  tell(line, ENDED, NONE);
#endif
  leased[line] = NONE
}

/* lease_server::revoke_all */
inline revoke_all(rank, version) {
  for (each_line : line_of(rank, 0) .. line_of(rank, READERS - 1)) {
    if
    :: leased[each_line] == version -> revoke(each_line)
    :: else
    fi
  }
  skip
}

/* lease_server::withdraw */
inline close_offer(rank, slot) {
  pub[rank].offers = pub[rank].offers & ~bit_of(pub[rank].content[slot]);
  pub[rank].content[slot] = NONE;
  pub[rank].published[slot] = 0
}

/* lease_server::review closes a retracted offer once it has no lease, and publishing::retract
 * returns only then. So the trainer never writes under a lease. */
inline close_if_free(rank) {
  is_held = false;
#ifndef NO_WAIT_IN_RETRACT
  for (each_line : line_of(rank, 0) .. line_of(rank, READERS - 1)) {
    is_held = is_held || leased[each_line] != NONE
  }
#endif
  if
  :: pub[rank].phase == RETRACTING && !is_held -> close_offer(rank, 0); pub[rank].phase = WRITING
  :: else
  fi
}

/* lease_server::choose */
inline choose(rank, which, version) {
  if
  :: which == NEWEST_FROM -> chosen = pub[rank].latest
  :: which == EXACTLY -> chosen = version
  :: which == OLDEST_FROM ->
     chosen = version;
     do
     :: chosen <= VERSIONS && !has(pub[rank].offers, chosen) -> chosen++
     :: else -> break
     od
  fi;
  if
  :: chosen < version || !has(pub[rank].offers, chosen) -> chosen = NONE
#ifndef NO_REFUSAL_IN_RETRACT
  :: pub[rank].phase == RETRACTING -> chosen = NONE
#endif
  :: else
  fi
}

inline stop_waiting(line) {
  waiting_choice[line] = 0;
  waiting_version[line] = NONE
}

/* lease_server::answer. It leaves the `want` of this line in place if that has to wait. */
inline answer(rank, line) {
  choose(rank, waiting_choice[line], waiting_version[line]);
  if
  :: chosen != NONE ->
     leased[line] = chosen;
     pub[rank].first_served = (pub[rank].first_served == 0 -> clock : pub[rank].first_served);
     slot_found = (pub[rank].content[0] == chosen -> 0 : SLOTS - 1);
     if
     :: is_stale(line)
     :: else ->
        replies[line] ! GRANT, chosen, slot_found, offered(rank), pub[rank].published[slot_found],
                        pub[rank].first_version, pub[rank].first_served
     fi;
     stop_waiting(line)
  :: chosen == NONE && waiting_choice[line] == EXACTLY &&
     waiting_version[line] <= pub[rank].latest ->
     tell(line, ENDED, NONE);
     stop_waiting(line)
  :: else
  fi
}

/* lease_server::handle, for one line. */
proctype lease_server(byte line) {
end:
  do
  :: d_step {
       requests[line] ? asked_kind, asked_choice, asked_version;
       if
       /* lease_server::handle(want). agreement::ask sends the `release` of the former ticket right behind
        * it, and the model takes the two as one message. */
       :: asked_kind == WANT ->
          leased[line] = NONE;
          waiting_choice[line] = asked_choice;
          waiting_version[line] = asked_version;
          answer(rank_of(line), line);
          if
          :: waiting_version[line] != NONE -> tell(line, PARKED, pub[rank_of(line)].latest)
          :: else
          fi
       /* lease_server::handle(release) */
       :: asked_kind == RELEASE -> leased[line] = NONE; stop_waiting(line)
       /* lease_server::handle(confirm) */
       :: asked_kind == CONFIRM ->
          if
#ifndef NO_LEASE_CHECK
          :: leased[line] == NONE
#endif
          :: else -> tell(line, CONFIRMED, NONE); leased[line] = NONE
          fi
       fi;
       close_if_free(rank_of(line))
     }
#ifndef NO_EXPIRY
  /* lease_table::end_of. The model has no timers, so any lease may have lapsed at any time. As in
   * lease_server::review, it is ended only when its memory is needed. */
  :: d_step {
       pub[rank_of(line)].phase == RETRACTING && leased[line] != NONE;
       revoke(line);
       close_if_free(rank_of(line))
     }
#endif
  od
}

/* publishing::take_slot, and lease_server::withdraw if the slot holds a version. */
inline take_slot(rank, slot) {
#ifndef NO_REVOCATION_ON_REUSE
  old_version = pub[rank].content[slot];
  if
  :: old_version != NONE -> revoke_all(rank, old_version)
  :: else
  fi;
#endif
  close_offer(rank, slot);
  pub[rank].filling = slot;
  pub[rank].phase = WRITING
}

/* lease_server::publish */
inline publish(rank) {
  pub[rank].latest = pub[rank].next;
  pub[rank].offers = pub[rank].offers | bit_of(pub[rank].next);
  pub[rank].content[pub[rank].filling] = pub[rank].next;
  pub[rank].published[pub[rank].filling] = clock;
  if
  :: pub[rank].first_version == NONE -> pub[rank].first_version = pub[rank].next
  :: else
  fi;
  pub[rank].next++;
  pub[rank].filling = 0;
  pub[rank].written = 0;
  pub[rank].phase = IDLE;
#ifndef NO_ANSWER_ON_PUBLISH
  /* lease_server::answer_waiting */
  for (each_line : line_of(rank, 0) .. line_of(rank, READERS - 1)) {
    if
    :: waiting_version[each_line] != NONE -> answer(rank, each_line)
    :: else
    fi
  }
#endif
  skip
}

#define may_step(rank) \
  (pub[rank].born != 0 && pub[rank].phase == IDLE && pub[rank].next <= VERSIONS)

/* A trainer rank publishes every version up to VERSIONS, at its own pace. */
proctype trainer(byte me) {
end:
  do
  /* publishing::retract and lease_server::retract */
  :: d_step { may_step(me) && is_zero_copy(me); pub[me].phase = RETRACTING; close_if_free(me) }
#ifndef NO_EXPIRY
  /* lease_table::end_of ends every lease once `max_hold` has passed, even one that is renewed. */
  :: d_step { pub[me].phase == RETRACTING; revoke_all(me, pub[me].latest); close_if_free(me) }
#endif
  /* An empty slot is taken first. Otherwise lease_table::least_missed decides by times and by
   * other readers' leases, so the model takes either slot. */
  :: d_step {
       may_step(me) && !is_zero_copy(me) &&
       (pub[me].content[0] == NONE || pub[me].content[SLOTS - 1] != NONE);
       take_slot(me, 0)
     }
#if SLOTS == 2
  :: d_step { may_step(me) && !is_zero_copy(me) && pub[me].content[0] != NONE; take_slot(me, 1) }
#endif
  /* The optimizer, or publishing::fill, writes one element at a time. */
  :: d_step {
       pub[me].phase == WRITING && pub[me].written < ELEMENTS;
       pub[me].memory[pub[me].filling * ELEMENTS + pub[me].written] =
           element(current_run, pub[me].next);
       pub[me].written++
     }
  :: d_step { pub[me].phase == WRITING && pub[me].written == ELEMENTS; publish(me) }
  od
}
