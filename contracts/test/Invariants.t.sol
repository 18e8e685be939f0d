// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

/// @dev Forge calls the `act` functions in random order. Each does nothing unless the contract should allow it, so
/// any revert is a failure.
contract InvariantsTest is Harness {
    struct Target {
        address addr;
        bytes4[] selectors;
    }

    uint160 private constant PEERS = 5;

    uint256 private paidInWei;
    uint256 private finalized;
    F.Score[] private scores;
    F.Penalty[] private penalties;

    function setUp() external {
        _begin(12);
        paidInWei = POOL + 3 * STAKE;
    }

    function targetSelectors() external view returns (Target[] memory targets) {
        targets = new Target[](1);
        bytes4[] memory acts = new bytes4[](6);
        (acts[0], acts[1], acts[2]) = (this.actJoin.selector, this.actSubmit.selector, this.actSettle.selector);
        (acts[3], acts[4], acts[5]) = (this.actWithdraw.selector, this.actFund.selector, this.actWait.selector);
        targets[0] = Target(address(this), acts);
    }

    function targetContracts() external view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(this);
    }

    function actJoin(uint256 seed) external {
        (address peer, F.State memory s) = (_peer(seed), _state());
        F.Member memory member = _member(peer);
        if (s.phase == F.Phase.Ended) return;
        if (member.status == F.Status.Unknown) return _admit(peer, 1, "");
        if (member.status == F.Status.Suspended) return fed.reinstate(peer);
        uint32 next = s.phase == F.Phase.Open ? s.round : s.round + 1;
        if (member.status == F.Status.Active && member.dueRound >= next) return;
        paidInWei += STAKE - member.stakeWei;
        _join(peer, STAKE - member.stakeWei);
    }

    function actSubmit(uint8 chosen) external {
        for (uint256 i; i < PEERS; ++i) {
            (F.State memory s, F.Member memory member) = (_state(), _member(_peer(i)));
            bool may = s.phase == F.Phase.Open && member.status == F.Status.Active && member.submittedRound != s.round;
            if (may && (chosen >> i) & 1 == 1) _submit(_peer(i), s.round);
        }
    }

    function actSettle(uint256 seed) external {
        F.State memory s = _state();
        if (s.phase != F.Phase.Closed) return;
        delete scores;
        delete penalties;
        for (uint256 i; i < PEERS; ++i) {
            if (_member(_peer(i)).submittedRound != s.round) continue;
            uint256 dice = uint256(keccak256(abi.encode(seed, s.round, i)));
            scores.push(F.Score(_peer(i), int32(uint32(dice))));
            if ((dice >> 32) % 6 == 0) penalties.push(F.Penalty(_peer(i), (dice >> 64) % 2 == 0));
        }
        _finalize(F.Result(s.round, seed % 5 == 0 ? fed.model() : _cid(s.round), _cid(0), scores, penalties));
        VM.assertEq(s.round, ++finalized, "rounds are finalized once each, in order");
    }

    function actWithdraw(uint256 seed) external {
        address account = seed % (PEERS + 1) == PEERS ? address(this) : _peer(seed);
        F.Member memory member = _member(account);
        if (member.unclaimedWei > 0 || (_state().phase == F.Phase.Ended && member.stakeWei > 0)) _withdraw(account);
    }

    function actFund(uint56 amountWei) external {
        if (_state().phase == F.Phase.Ended) return;
        paidInWei += amountWei;
        VM.deal(address(this), amountWei);
        fed.fund{value: amountWei}();
    }

    function actWait(uint256 seed) external {
        F.State memory s = _state();
        if (s.phase != F.Phase.Open) return;
        _wait(DEADLINE_S);
        if (s.submitted >= 2) fed.closeRound(s.round);
        else if (uint256(keccak256(abi.encode(seed, s.round))) % 20 == 0) fed.close("too few peers");
    }

    function invariantTheMoneyAddsUp() external view {
        uint256 owedWei = fed.poolWei() + _member(address(this)).unclaimedWei;
        uint256 outWei = address(0).balance + address(this).balance;
        for (uint256 i; i < PEERS; ++i) {
            F.Member memory member = _member(_peer(i));
            owedWei += member.stakeWei + member.unclaimedWei;
            outWei += _peer(i).balance;
        }
        VM.assertEq(address(fed).balance, owedWei, "balance against pool, stakes and unclaimed pay");
        VM.assertEq(paidInWei, owedWei + outWei, "paid in against held, withdrawn and burned");
    }

    function invariantTheCountersMatchTheMembers() external view {
        (F.State memory s, F.State memory counted) = (_state(), _state());
        (counted.active, counted.awaited, counted.submitted, counted.dueNext) = (0, 0, 0, 0);
        for (uint256 i; i < PEERS; ++i) {
            F.Member memory member = _member(_peer(i));
            if (member.submittedRound == s.round) ++counted.submitted;
            if (member.status != F.Status.Active) continue;
            ++counted.active;
            if (member.dueRound == s.round && s.phase == F.Phase.Open) ++counted.awaited;
            if (member.dueRound == s.round + 1) ++counted.dueNext;
        }
        VM.assertEq(abi.encode(s), abi.encode(counted), "state");
    }

    function _peer(uint256 seed) private pure returns (address) {
        return address(uint160(A) + uint160(seed % PEERS));
    }
}
