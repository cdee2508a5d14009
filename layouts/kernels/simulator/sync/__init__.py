"""State and semantics of CTA, warp and cluster barriers and of mbarriers."""
