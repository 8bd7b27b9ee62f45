// Each decoding sequence's guesses at its next tokens.
#pragma once
#include "decode/drafts/gain.cuh"
#include "decode/drafts/lookup.cuh"

static_assert(MOST_DRAFTS < STEP_ROWS);

// The last row must still yield a token within the limit, and the journal must hold all that the step may yield.
__device__ inline int room_for_drafts(const Arguments& args, const Sequence& sequence, int steps_left) {
  if (sequence.length - sequence.position != 1 || sequence.length >= sequence.limit) return 0;
  const int room = min(min(sequence.limit - sequence.length, steps_left) - 1, args.fixed_drafts ? args.fixed_drafts : MOST_DRAFTS);
  if (!is_masked(sequence)) return room;
  return may_ask_for_drafts(*sequence.adjustments) ? min(room, MASKED_DRAFTS) : 0;
}

struct Guess {
  int token, kind;
};

// A warp takes a sequence, and a lane guesses so many places after its next token. A learned drafter's tokens come later.
__device__ inline Guess guess_of(const Arguments& args, const History& history, u32 match) {
  const Sequence& sequence = history.sequence;
  const int ahead = lane_id(), matched = match >> POSITION_BITS;
  const Guess learned = {ahead < MOST_GUESSES ? 0 : NO_TOKEN, LEARNED + ahead};
  if (sequence.script && MOST_GUESSES) return learned;
  if (sequence.script) return {sequence.length + ahead < sequence.limit ? __ldg(sequence.script + sequence.length + ahead) : NO_TOKEN, FORCED};
  if (is_masked(sequence) && forced_token(*sequence.adjustments, 0) != NO_TOKEN) return {forced_token(*sequence.adjustments, ahead), FORCED};
  if (MOST_GUESSES && (args.fixed_drafts || !match || chance_of(*args.drafting, LEARNED) > chance_of(*args.drafting, matched - 1))) return learned;
  return {history.copied(match, ahead), min(matched + ahead, LONGEST_MATCH) - 1};
}

// By all computing warps, once `sequences` and `room` are in the scratch.
__device__ inline void propose(const Arguments& args) {
  AdvanceScratch& scratch = shared().advance;
  const int reach = look_up(args), lane = lane_id();
#pragma unroll 1
  for (int number = warp_id(); number < STEP_ROWS; number += WARPS) {
    const Guess own = lane < scratch.room[number] ? guess_of(args, History(args, scratch.sequences[number], reach), scratch.matches[number]) : Guess{NO_TOKEN};
    const u32 valid = __ballot_sync(ALL_LANES, u32(own.token) < VOCABULARY);
    const int count = __popc(valid & ~(valid + 1));
    Proposal& proposal = args.drafting->proposals[number];
    if (lane == 0) {
      scratch.is_learned[number] = own.kind == LEARNED;
      proposal.count = own.kind == LEARNED ? 0 : count, proposal.row = proposal.block_row = -1;
    }
    if (lane < MOST_DRAFTS) proposal.tokens[lane] = own.token, proposal.kinds[lane] = lane < count ? own.kind : LEARNED + lane;
    // Fixed drafts fall off a little too, so that the sequences take turns.
    if (lane < STEP_ROWS) scratch.chances[number][lane] = lane >= count ? 0 : args.fixed_drafts ? 0.9f : chance_of(*args.drafting, own.kind);
  }
  compute_sync();
}
