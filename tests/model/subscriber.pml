/* One pull from two ranks, which pull.pml includes. There is one reader, so a rank's number is
 * also its line's. The pull has no timeout, so that a wait that never ends shows as such. */

mtype = { REACHING, AGREEING, READING, SUCCEEDED, FAILED };
mtype = { VERSION_GONE, PEER_LOST };

/* This is a `ticket` with its grant, and its leg of a `reading`. */
typedef ticket_state {
  byte from;
  byte parked_after;
  byte granted;
  byte slot;
  byte offered_then;
  byte published;
  byte first_version;
  byte first_served;
  mtype failure;
  bool is_confirming;
  bool is_confirmed;
  byte elements_read;
}
ticket_state ticket[RANKS];

/* These are from each source's `description`. No two publishers are made at one time here, so that
 * time also serves as the identity. It is 0 while the subscriber has no line to the source. */
byte source_born[RANKS];
byte source_restarts[RANKS];
/* A line breaks when its publisher dies, and the subscriber notices later. */
bool is_broken[RANKS];

mtype stage = REACHING;
byte named;  /* This is the version in `pull(v)`, or NONE in `pull()`. */
byte target;
bool has_news;
byte weights[RANKS * ELEMENTS];

/* This is the `last_pull_sources` of the last agreement. */
byte last_born[RANKS];
byte last_version;

/* With no launcher to count restarts, the restart rule excepts one case from the promise: a restart
 * while the survivor has leased its first version to nobody, of a rank that was in no agreement of
 * this subscriber's. No rule reads this, and CHECKS_EVERY_RESTART takes the exception away. */
bool looks_like_a_late_start;

hidden byte r, e, lowest, highest, common;
hidden byte news_kind, news_version, news[5];
hidden byte each_shard_is_as_granted, all_are_of_one_version, all_are_of_one_run, is_witness;

#define max(a, b) ((a) > (b) -> (a) : (b))
#define is_granted(i) (ticket[i].granted != NONE && ticket[i].failure == 0)
#define earliest_possible(i) \
  (ticket[i].granted != NONE -> ticket[i].granted + (ticket[i].failure != 0) \
                              : ticket[i].parked_after + 1)

/* lease::ask */
inline transmit(i, kind, which, version) {
  if
  :: is_broken[i] || source_born[i] == 0 || ticket[i].failure != 0 || ticket[i].is_confirmed
  :: else -> requests[i] ! kind, which, version
  fi
}

inline clear_ticket(i) {
  end_ticket(i);
  ticket[i].from = NONE;
  ticket[i].parked_after = NONE;
  ticket[i].granted = NONE;
  ticket[i].slot = 0;
  ticket[i].offered_then = 0;
  ticket[i].published = 0;
  ticket[i].first_version = NONE;
  ticket[i].first_served = 0;
  ticket[i].failure = 0;
  ticket[i].is_confirming = false;
  ticket[i].is_confirmed = false;
  ticket[i].elements_read = 0
}

/* agreement::ask. As in lease::lease, a ticket for a line that is lost has failed at once. */
inline ask(i, which, version) {
  clear_ticket(i);
  ticket[i].from = version;
  ticket[i].failure = (source_born[i] == 0 -> PEER_LOST : 0);
  transmit(i, WANT, which, version)
}

/* An attempt ends, and lease::~lease releases its leases. The weights are cleared only to save
 * states: the next attempt reads every element again. */
inline end_attempt(next_stage) {
  for (r : 0 .. RANKS - 1) {
    transmit(r, RELEASE, 0, NONE);
    clear_ticket(r)
  }
  for (e : 0 .. RANKS * ELEMENTS - 1) {
    weights[e] = 0
  }
  target = NONE;
  has_news = false;
  stage = next_stage
}

/* fetcher::fill tries again, unless the version that the caller named has gone. */
inline note_setback(reason) {
  if
  :: named != NONE && reason == VERSION_GONE -> end_attempt(FAILED)
  :: else -> end_attempt(REACHING)
  fi
}

/* agreement::choose_target */
inline choose_target() {
  lowest = 1;
  highest = 1;
  common = 255;
  for (r : 0 .. RANKS - 1) {
    highest = max(highest, earliest_possible(r));
    if
    :: is_granted(r) -> common = common & ticket[r].offered_then
    :: else -> lowest = max(lowest, earliest_possible(r))
    fi
  }
  if
  :: (common >> lowest) == 0 || ticket[0].failure != 0 || ticket[1].failure != 0 -> target = highest
  :: else ->
     do
     :: is_granted(0) && is_granted(1) && (common >> (target + 1)) != 0 -> target++
     :: else -> break
     od
  fi;
  for (r : 0 .. RANKS - 1) {
    if
    :: target != NONE && !(is_granted(r) && ticket[r].granted == target) ->
       ask(r, OLDEST_FROM, target)
    :: else
    fi
  }
}

/* agreement::chase */
inline chase() {
#ifndef NO_RISING_TARGET
  for (r : 0 .. RANKS - 1) {
    target = max(target, earliest_possible(r))
  }
#endif
  for (r : 0 .. RANKS - 1) {
    if
    :: is_granted(r) && ticket[r].granted == target
    :: ticket[r].granted == NONE && max(ticket[r].from, earliest_possible(r)) == target
    :: else -> ask(r, OLDEST_FROM, target)
    fi
  }
}

/* These four tell a restart from a late start. Source i is the older one. */
#ifdef NO_RESTART_COUNTS
#define counts_differ false
#else
#define counts_differ (source_restarts[0] != source_restarts[1])
#endif
#ifdef NO_FIRST_VERSION_CHECK
#define is_not_first false
#else
#define is_not_first (ticket[0].first_version != target || ticket[1].first_version != target)
#endif
#ifdef NO_FIRST_SERVED_CHECK
#define had_served(i) false
#else
#define had_served(i) (ticket[i].first_served < source_born[1 - i])
#endif
#ifdef NO_SURVIVOR_CHECK
#define has_survived(i) false
#else
#define has_survived(i) (last_born[i] == source_born[i] && last_born[1 - i] != source_born[1 - i])
#endif

/* find_outdated, for two sources. */
#define dates_from_before(i) \
  ((has_survived(i) && target <= last_version) || \
   (ticket[i].published < source_born[1 - i] && \
    (counts_differ || is_not_first || has_survived(i) || had_served(i))))

/* agreement::check_restarts */
inline check_restarts() {
  if
#ifndef NO_RESTART_RULE
  :: dates_from_before(0) || dates_from_before(1) ->
     if
     :: named != NONE -> end_attempt(FAILED)
     :: else -> target++; chase()
     fi
#endif
  :: else ->
#ifdef RESTARTS
     last_born[0] = source_born[0];
     last_born[1] = source_born[1];
     last_version = target;
     looks_like_a_late_start = looks_like_a_late_start && source_born[1] == pub[1].born;
#endif
     stage = READING
  fi
}

/* agreement::check_answers */
#define is_fatal(i) (ticket[i].failure == PEER_LOST || (ticket[i].failure != 0 && named != NONE))

/* agreement::advance */
inline agree() {
  if
#ifdef NO_AGREEMENT
  :: is_granted(0) && is_granted(1) -> target = max(ticket[0].granted, ticket[1].granted)
#endif
  :: target == NONE -> choose_target()
  :: target != NONE && named == NONE -> chase()
  :: else
  fi;
  if
  :: target != NONE && is_granted(0) && is_granted(1) -> check_restarts()
  :: else
  fi
}

/* source::pass_on and lease::ask_for */
inline receive(i) {
  replies[i] ? news_kind, news_version, news[0], news[1], news[2], news[3], news[4];
  if
  :: news_kind == PARKED -> ticket[i].parked_after = news_version
  :: news_kind == GRANT ->
     ticket[i].granted = news_version;
     ticket[i].parked_after = NONE; /* Nothing reads it once there is a grant. */
     ticket[i].slot = news[0];
     ticket[i].offered_then = news[1];
     ticket[i].published = news[2];
     ticket[i].first_version = news[3];
     ticket[i].first_served = news[4]
  :: news_kind == ENDED -> ticket[i].failure = VERSION_GONE
  :: news_kind == CONFIRMED -> ticket[i].is_confirmed = true
  fi;
  has_news = stage == AGREEING
}

/* source::lose and source::give_up */
inline lose(i) {
  drop_replies(i);
  is_broken[i] = false;
  source_born[i] = 0;
  if
  :: stage != REACHING && !ticket[i].is_confirmed && ticket[i].failure == 0 ->
     ticket[i].failure = PEER_LOST
  :: else
  fi;
  has_news = stage == AGREEING
}

/* A read is one-sided: it takes whatever the memory holds, with or without a lease. */
inline read_element(i) {
  weights[i * ELEMENTS + ticket[i].elements_read] =
      pub[i].memory[ticket[i].slot * ELEMENTS + ticket[i].elements_read];
  ticket[i].elements_read++
}

/* read_and_confirm asks for the confirmation after the last byte, and waits for it. */
#define has_read(i) (ticket[i].elements_read == ELEMENTS)
#ifdef NO_CONFIRM_AFTER_DATA
#define may_confirm(i) (!ticket[i].is_confirming)
#else
#define may_confirm(i) (!ticket[i].is_confirming && has_read(i))
#endif
#ifdef NO_CONFIRMATION
#define is_done(i) (has_read(i) && ticket[i].failure == 0)
#else
#define is_done(i) (has_read(i) && ticket[i].failure == 0 && ticket[i].is_confirmed)
#endif

/* This is the first of the five promises. It has three parts, so that a failure tells its cause. */
inline check_weights() {
  each_shard_is_as_granted = true;
  all_are_of_one_version = true;
  all_are_of_one_run = true;
  for (e : 0 .. RANKS * ELEMENTS - 1) {
    if
    :: version_of(weights[e]) == target
    :: else ->
       all_are_of_one_version = false;
       each_shard_is_as_granted =
           each_shard_is_as_granted && version_of(weights[e]) == ticket[e / ELEMENTS].granted
    fi;
    all_are_of_one_run = all_are_of_one_run && run_of(weights[e]) == run_of(weights[0])
  }
#ifndef CHECKS_EVERY_RESTART
  all_are_of_one_run = all_are_of_one_run || (looks_like_a_late_start && target == 1);
#endif
  assert(each_shard_is_as_granted);
  assert(all_are_of_one_version);
  assert(all_are_of_one_run);
#ifdef WITNESS
  /* A violation of this one shows that a pull of that kind can succeed. */
  is_witness = WITNESS;
  assert(!is_witness)
#endif
}

/* These steps of the subscriber concern one source. */
proctype source(byte me) {
end:
  do
  /* source::reach. A description's fields never change in a publisher's life, so asking for it and
   * getting it are one step. */
  :: d_step {
       stage == REACHING && source_born[me] == 0 && pub[me].born != 0;
       source_born[me] = pub[me].born;
       source_restarts[me] = pub[me].restarts
     }
  :: d_step { len(replies[me]) > 0; receive(me) }
  :: d_step { is_broken[me]; lose(me) }
  :: d_step { stage == READING && !has_read(me); read_element(me) }
  :: d_step {
       stage == READING && may_confirm(me);
       transmit(me, CONFIRM, 0, NONE);
       ticket[me].is_confirming = true
     }
  :: d_step {
       (stage == AGREEING && is_fatal(me)) || (stage == READING && ticket[me].failure != 0);
       note_setback(ticket[me].failure)
     }
  od
}

/* fetcher::fill and attempt::run */
proctype subscriber() {
end:
  do
  /* agreement::agreement */
  :: d_step {
       stage == REACHING && source_born[0] != 0 && source_born[1] != 0;
       target = named;
       for (r : 0 .. RANKS - 1) {
         if
         :: named == NONE -> ask(r, NEWEST_FROM, 1)
         :: else -> ask(r, EXACTLY, named)
         fi
       }
       stage = AGREEING
     }
  /* The real actor takes a turn after every message. Here it may also take one after several. */
  :: d_step { has_news && !is_fatal(0) && !is_fatal(1); has_news = false; agree(); skip }
  :: d_step {
       stage == READING && is_done(0) && is_done(1);
       check_weights();
       end_attempt(SUCCEEDED)
     }
  od
}
