using namespace cute;
template <int kM, int kN, class TileK> __global__ void k(float* p) {
 int tid = threadIdx.x;
 auto bM = Int<kM>{};
 using TS = Shape<Int<kM>, Int<kN>, TileK>;
 auto mma = make_tiled_mma(GMMA::ss_op_selector<half_t, half_t, float, TS, GMMA::Major::K, GMMA::Major::K>());
 auto mma2 = make_tiled_mma(SM90::GMMA::ss_op_selector<half_t, half_t, float, decltype(make_shape(bM, Int<kN>{}, _16{}))>());
 auto c = make_tiled_copy(Copy_Atom<DefaultCopy, float>{}, Layout<Shape<_4, _32>>{}, Layout<_1>{});
 auto t = make_tensor(make_gmem_ptr(p), Layout<Shape<_64,_32>>{});
 auto a = c.get_slice(tid); auto b = mma.get_thread_slice(tid); auto d = c.get_slice(tid);
 auto x = a.partition_S(t); auto y = b.partition_C(t); auto z = d.partition_D(t);
 copy(c, x, z); print(coalesce(x.layout()));
 auto w = local_partition(t, Layout<Shape<_4,_32>>{}, tid);
 auto _1 = make_layout(5); auto u = make_layout(_1, _1);
}
