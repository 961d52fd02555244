// What comes before a product: staging the rows of x that it cannot read in place, and for a grouped one, sorting
// its pairs. The two do not depend on each other, so they share a launch: the first blocks stage, and the rest sort.
#include "routing.cuh"
#include "staging.cuh"

struct StageArgs {
  Input input;
  Matrix out;     // contiguous, with rows of `padded_k`
  float* scales;  // what each row is divided by, if they are rescaled
  i64 rows, padded_k, rows_per_block;
  i64 by_pair;  // whether there is a row for each pair, in the order of its own expert's columns
  Routes routes;
  Matrix result;  // where the product's rows go
  i64 result_width;
};

static_assert(TEAM_SCRATCH * sizeof(float) <= SHARED_BYTES);

DEVICE void stage_rows(const StageArgs& a) {
  const RowTeam team(a.rows_per_block);
  i64 own = blockIdx.x * a.rows_per_block + team.row, row = lesser(own, a.rows - 1);
  Input input = a.input;
  if (GATHERS && a.by_pair) {
    const Routing& routing = a.routes.routing;
    unsigned expert = routing.indices[row];
    input.columns = expert_of(routing, expert < routing.experts ? expert : 0).columns;
    row /= routing.pairs_per_row;
  }
  u8* target = own < a.rows ? element_at(a.out, own, 0) : nullptr;
  float scale = stage_row(input, row, team, target, a.out.dtype, a.padded_k, (float*)shared_memory());
  if (target && a.scales && team.rank == 0) a.scales[own] = scale;
}

KERNEL __launch_bounds__(THREADS, GATHERS ? 1 : 2) stage(const StageArgs a) {
  follow_previous_kernel();
  const Routing& routing = a.routes.routing;
  i64 expert = blockIdx.x - ceil_div(a.rows, a.rows_per_block);
  if (expert < 0) stage_rows(a);
  else if (expert < routing.experts) sort_pairs(a.routes, expert, a.by_pair ? 1 : routing.pairs_per_row, (int*)shared_memory());
  else mark_strays(routing, a.result, a.result_width);
}
