// One of each finding and each kind of entry that a scan reports.
#include "absent.h"
using Tile = Layout<Shape<_4, _4>, Stride<_4, _1>>;
static_assert(size(Tile{}) == 32);
auto load = make_tma_copy(SM90_TMA_LOAD{}, make_tensor(make_gmem_ptr<half_t>(nullptr), Layout<Shape<_64, _64>, Stride<Int<65>, _1>>{}), Layout<Shape<_8, _64>, Stride<_64, _1>>{});
auto store = make_tma_copy(SM90_TMA_STORE{}, make_tensor(make_gmem_ptr<half_t>(nullptr), Layout<Shape<_64, _64>, Stride<_64, _1>>{}), Layout<Shape<_8, _64>, Stride<_64, _1>>{});
using Thirds = decltype(composition(Tile{}, Layout<_4, _3>{}));
template <int Rows> struct Padded { using Type = Layout<Shape<Int<Rows>, _16>>; };
void launch(int rows) { auto matrix = make_layout(make_shape(rows, 8)); }
