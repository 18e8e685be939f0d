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
    uint256 private fundedWei = POOL;
    uint256 private earnedWei;
    uint256 private finalized;
    /// @dev The aggregators' keys. A queued replacement gives `queuedKey` the seat `queuedKey % 3`.
    uint256[3] private keys = [3, 1, 2];
    uint256 private lastKey = 3;
    uint256 private queuedKey;
    /// @dev What each peer staked and earned, less what a quorum slashed.
    mapping(address peer => uint256) private ownedWei;
    mapping(address peer => uint256) private unlockAt;
    mapping(address peer => uint32) private answeredRound;
    mapping(address peer => uint32) private submittedRound;
    F.Score[] private scores;
    F.Penalty[] private penalties;

    function setUp() external {
        _begin(12);
        paidInWei = POOL + 3 * STAKE;
        ownedWei[A] = ownedWei[B] = ownedWei[C] = STAKE;
    }

    function targetSelectors() external view returns (Target[] memory targets) {
        targets = new Target[](1);
        bytes4[] memory acts = new bytes4[](9);
        (acts[0], acts[1], acts[2]) = (this.actJoin.selector, this.actAnswer.selector, this.actSettle.selector);
        (acts[3], acts[4], acts[5]) = (this.actWithdraw.selector, this.actFund.selector, this.actWait.selector);
        (acts[6], acts[7], acts[8]) = (this.actLeave.selector, this.actReplace.selector, this.actClose.selector);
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
        if (member.status == F.Status.Suspended || member.status == F.Status.Left) return fed.reinstate(peer);
        uint32 next = s.phase == F.Phase.Open ? s.round : s.round + 1;
        if (member.status == F.Status.Active && member.dueRound >= next) return;
        paidInWei += STAKE - member.stakeWei;
        ownedWei[peer] += STAKE - member.stakeWei;
        delete unlockAt[peer];
        _join(peer, STAKE - member.stakeWei);
    }

    function actLeave(uint256 seed) external {
        F.Status status = _member(_peer(seed)).status;
        if (_state().phase == F.Phase.Ended || !_oneIn(3, seed)) return;
        if (status != F.Status.Active && status != F.Status.Suspended) return;
        unlockAt[_peer(seed)] = VM.getBlockTimestamp() + LEAVE_DELAY_S;
        _leave(_peer(seed));
    }

    function actReplace() external {
        if (_state().phase == F.Phase.Ended || queuedKey > 0) return;
        queuedKey = ++lastKey;
        (address leaving, address joining) = (VM.addr(keys[queuedKey % 3]), VM.addr(queuedKey));
        _approve(keys[0], leaving, joining);
        _approve(keys[2], leaving, joining);
        fed.replace(leaving, joining, "age1");
    }

    function actClose(uint256 seed) external {
        F.State memory s = _state();
        if (s.phase == F.Phase.Ended || !_oneIn(30, seed)) return;
        fed.close("early");
        if (s.answered >= 2) _isAt(s.phase, s.round);
    }

    function actAnswer(uint8 chosen, uint256 seed) external {
        for (uint256 i; i < PEERS; ++i) {
            (F.State memory s, F.Member memory member) = (_state(), _member(_peer(i)));
            bool may = s.phase == F.Phase.Open && member.status == F.Status.Active;
            if (!may || answeredRound[_peer(i)] == s.round || (chosen >> i) & 1 == 0) continue;
            answeredRound[_peer(i)] = s.round;
            if (_oneIn(4, seed ^ i)) {
                _sitOut(_peer(i), s.round);
            } else {
                submittedRound[_peer(i)] = s.round;
                _submit(_peer(i), s.round);
            }
        }
    }

    function actSettle(uint256 seed) external {
        F.State memory s = _state();
        if (s.phase != F.Phase.Closed) return;
        delete scores;
        delete penalties;
        for (uint256 i; i < PEERS; ++i) {
            if (submittedRound[_peer(i)] != s.round) continue;
            uint256 dice = uint256(keccak256(abi.encode(seed, s.round, i)));
            scores.push(F.Score(_peer(i), int32(uint32(dice))));
            if ((dice >> 32) % 6 == 0) penalties.push(F.Penalty(_peer(i), (dice >> 64) % 2 == 0));
        }
        _book(F.Result(s.round, seed % 5 == 0 ? fed.model() : _cid(s.round), _cid(0), scores, penalties));
        if (queuedKey > 0 && _state().phase == F.Phase.Open) (keys[queuedKey % 3], queuedKey) = (queuedKey, 0);
        VM.assertEq(s.round, ++finalized, "rounds are finalized once each, in order");
    }

    function actWithdraw(uint256 seed) external {
        address account = seed % (PEERS + 1) == PEERS ? address(this) : _peer(seed);
        (F.State memory s, F.Member memory member) = (_state(), _member(account));
        bool left = unlockAt[account] > 0 && VM.getBlockTimestamp() >= unlockAt[account];
        bool free = s.phase == F.Phase.Ended || (left && submittedRound[account] != s.round);
        uint256 dueWei = member.unclaimedWei + (free ? member.stakeWei : 0);
        uint256 beforeWei = account.balance;
        if (dueWei == 0) _refused(F.NothingToWithdraw.selector, "");
        _withdraw(account);
        VM.assertEq(account.balance - beforeWei, dueWei, "withdrawn");
    }

    function actFund(uint56 amountWei) external {
        if (_state().phase == F.Phase.Ended) return;
        paidInWei += amountWei;
        fundedWei += amountWei;
        VM.deal(address(this), amountWei);
        fed.fund{value: amountWei}();
    }

    function actWait() external {
        F.State memory s = _state();
        if (s.phase != F.Phase.Open) return;
        _wait(DEADLINE_S);
        if (s.answered >= 2) fed.closeRound(s.round);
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

    function invariantTheOwnerNeverTakesStakesOrEarnedPay() external view {
        for (uint256 i; i < PEERS; ++i) {
            F.Member memory member = _member(_peer(i));
            VM.assertEq(member.stakeWei + member.unclaimedWei + _peer(i).balance, ownedWei[_peer(i)], "a peer's own");
        }
        uint256 ownersWei = _member(address(this)).unclaimedWei + address(this).balance;
        VM.assertEq(ownersWei, _state().phase == F.Phase.Ended ? fundedWei - earnedWei : 0, "the owner's");
    }

    function invariantOnlyTheCurrentAggregatorsHaveSeats() external view {
        for (uint256 key = 1; key <= lastKey; ++key) {
            VM.assertEq(abi.encode(fed.isAggregator(VM.addr(key))), abi.encode(keys[key % 3] == key), "seat");
        }
    }

    function invariantTheCountersMatchTheMembers() external view {
        (F.State memory s, F.State memory counted) = (_state(), _state());
        (counted.active, counted.awaited, counted.answered, counted.dueNext) = (0, 0, 0, 0);
        for (uint256 i; i < PEERS; ++i) {
            F.Member memory member = _member(_peer(i));
            if (answeredRound[_peer(i)] == s.round) ++counted.answered;
            VM.assertEq(abi.encode(member.submitted), abi.encode(submittedRound[_peer(i)] == s.round), "submitted");
            if (member.status != F.Status.Active) continue;
            ++counted.active;
            if (member.dueRound == s.round && s.phase == F.Phase.Open) ++counted.awaited;
            if (member.dueRound == s.round + 1) ++counted.dueNext;
        }
        VM.assertEq(abi.encode(s), abi.encode(counted), "state");
    }

    /// @dev Finalizes, and notes what that earns and costs each peer.
    function _book(F.Result memory result) private {
        for (uint256 i; i < penalties.length; ++i) {
            if (penalties[i].slash) ownedWei[penalties[i].peer] -= _member(penalties[i].peer).stakeWei;
        }
        uint256[PEERS] memory beforeWei;
        for (uint256 i; i < PEERS; ++i) beforeWei[i] = _member(_peer(i)).unclaimedWei;
        fed.finalize(result, _signedBy(keys[0], keys[1], result));
        for (uint256 i; i < PEERS; ++i) {
            uint256 paidWei = _member(_peer(i)).unclaimedWei - beforeWei[i];
            ownedWei[_peer(i)] += paidWei;
            earnedWei += paidWei;
        }
    }

    /// @dev Hashed, since the fuzzer favours small and round numbers.
    function _oneIn(uint256 odds, uint256 seed) private view returns (bool) {
        return uint256(keccak256(abi.encode(seed, paidInWei, finalized))) % odds == 0;
    }

    function _peer(uint256 seed) private pure returns (address) {
        return address(uint160(A) + uint160(seed % PEERS));
    }
}
